"""A pass over one model: its steps, its place in the plan, and what the cache has of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

from pipeline.cache import CachedResult, Part
from pipeline.context import Context
from pipeline.digest import digest_of
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Lazy, Work
from stages.data.samples import Samples, calibration_of
from stages.models.model import whole_model_of
from stages.passes.duration import Duration
from stages.passes.footprint import Footprint
from stages.passes.pass_key import key_of
from stages.passes.tower import tower_outputs

Findings = Mapping[str, Any]
"""Tensors or numbers by name, as one process has found them in its own batches."""
T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """One call that a walk makes to its pass. A solver's step within a layer is a `trace.Step`."""

    method: Literal["forward", "at_head", "backward", "at_embedding"]  # of the pass
    layer: int  # the head counts as the one after the last, and the embedding as -1

    @property
    def name(self) -> str:
        return f"{self.method}{max(self.layer, 0)}"


class Walker:
    """What a walk asks of its pass, besides the work at each step. `Pass` is its one subclass."""

    label: ClassVar[str]  # in a plan and beside the progress bar
    kind: ClassVar[str]  # of its results in the cache
    # Whether the pass changes a layer before the samples go through it. If so, `forward` is also
    # called for the layers that the cache has, on the way to later ones.
    changes_layers: ClassVar[bool] = False

    @property
    def key(self) -> object:
        return key_of(self)

    @property
    def goes_back(self) -> bool:
        return self.defines("backward")

    def defines(self, method: str) -> bool:
        """Whether the pass has work at the steps that call this method."""
        raise NotImplementedError

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Joins what two processes have found under one name."""
        return one + other

    # How the model is run.

    def samples_from(self, samples: Samples, store: Store) -> Samples:
        """The samples that it walks, which are usually the ones that it is given."""
        return samples

    def needs(self, walk: Walk) -> Sequence[Work[Any]]:
        """The results that it reads. They are computed first, unless its own is all cached."""
        return ()

    def product_dtype(self, device: torch.device) -> torch.dtype:
        return torch.float32

    @property
    def streams(self) -> int:
        """How many copies of the samples go through the model side by side."""
        return 1

    # What the cache holds.

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        """The names of the parts that a step leaves in the cache."""
        return [step.name] if self.defines(step.method) else []

    def lacks(self, walk: Walk, step: Step) -> bool:
        return len(walk.parts_of(step)) < len(self.part_names(walk, step))

    def is_done(self, walk: Walk) -> bool:
        return not any(self.lacks(walk, step) for step in walk.steps)

    def resume_points(self, walk: Walk) -> Mapping[int, str]:
        """The layers whose inputs are cached too, each with a digest of what those depend on."""
        return {}

    def shared(self) -> Walker:
        """The pass under whose key the parts are cached.

        Several passes can share one, if a part's name tells them apart.
        """
        return self

    def wishes(self) -> Sequence[Hashable] | None:
        """What this pass asks that another with the same `shared` could do on its way.

        None means that it neither makes wishes nor grants them.
        """
        return None


class Walk:
    """One pass over one store and its samples."""

    cached: CachedResult  # is set by `opened`

    def __init__(self, layer_pass: Walker, store: Store, ctx: Context, samples: Samples) -> None:
        self.layer_pass = layer_pass
        self.store = store
        self.ctx = ctx
        self.model = whole_model_of(store)
        self.layers = self.model.table.sizes.layers
        self.given_samples = samples
        self.samples = layer_pass.samples_from(samples, store)
        self.footprint = Footprint(ctx, self.model, self.samples)
        self.duration = Duration(ctx, self.model, self.samples)
        self.pictures = tower_outputs(store, ctx, samples)
        self._key = ctx.key(layer_pass.kind, layer_pass.shared().key, self.model.source_config)
        self._parts: dict[str, Part | None] = {}
        self._states: dict[object, Any] = {}
        if layer_pass.goes_back and self.model.table.head is None:
            raise UserError(
                f"{self.model.folder} has no head, so it has no predictions to take gradients of."
            )

    @property
    def inputs(self) -> list[Lazy]:
        return [self.given_samples.drawn, self.pictures, *self.needs, *self.store.values()]

    @cached_property
    def steps(self) -> list[Step]:
        steps = [Step("forward", layer) for layer in range(self.layers)]
        steps.append(Step("at_head", self.layers))
        if self.layer_pass.goes_back:
            steps += [Step("backward", layer) for layer in reversed(range(self.layers))]
            steps.append(Step("at_embedding", -1))
        return steps

    @cached_property
    def needs(self) -> Sequence[Work[Any]]:
        return self.layer_pass.needs(self)

    @property
    def wished(self) -> Sequence[Hashable]:
        """What the jobs that follow wish of this walk."""
        if self.layer_pass.wishes() is None:
            return ()
        return self._key.wishes(self.given_samples.options)

    def state(self, make: Callable[[Walk], T]) -> T:
        """The one object that `make` gives for this walk. A frozen pass can keep none itself."""
        if make not in self._states:
            self._states[make] = make(self)
        state: T = self._states[make]
        return state

    def part(self, name: str) -> Part | None:
        """A part, if the cache has it. All processes must ask for the same ones in one order."""
        if name not in self._parts:
            self._parts[name] = self.cached.get(name)
        return self._parts[name]

    def parts_of(self, step: Step) -> list[Part]:
        """The parts that the cache has of a step."""
        parts = []
        for name in self.layer_pass.part_names(self, step):
            if part := self.part(name):
                parts.append(part)
        return parts

    def all_parts(self) -> list[Part]:
        """The parts that the cache has, in the order of the steps."""
        parts = []
        for step in self.steps:
            parts += self.parts_of(step)
        return parts

    def keep(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> Part:
        """Caches a part. All processes must call this with the same values."""
        part = self.cached.put(name, tensors, notes)
        self._parts[name] = part
        return part

    def combined(self, findings: Findings) -> dict[str, torch.Tensor]:
        """Joins this process's findings with those of all the others."""
        local = {}
        for name, value in findings.items():
            local[str(name)] = torch.as_tensor(value).detach().cpu().contiguous()
        totals: dict[str, torch.Tensor] = {}
        for share in self.ctx.peers.gather(local):
            for name, value in share.items():
                if name in totals:
                    totals[name] = self.layer_pass.combine(name, totals[name], value)
                else:
                    totals[name] = value
        return totals

    @cached_property
    def data_digest(self) -> str:
        """A digest of the samples, and of those that the weights were calibrated on.

        The latter count because a Hub dataset is known by its samples alone.
        """
        samples = self.given_samples
        calibration = calibration_of(self.store) or samples
        kinds = [sample.kind for sample in samples.drawn.result()]
        return digest_of(samples.digest(), kinds, calibration.digest())

    def outline(self) -> str:
        """The key of the walk's `Work`. Passes that grant each other's wishes have the same."""
        layer_pass = self.layer_pass
        if layer_pass.wishes() is None:
            key = self.ctx.key(layer_pass.kind, layer_pass.key, self.model.source_config)
        else:
            key = self._key
        return key.outline(self.given_samples.options)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Opens the walk's result in the cache. Its parts can be read and kept only meanwhile."""
        with self._key.opened(self.data_digest) as cached:
            self.cached = cached
            yield
