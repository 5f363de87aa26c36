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
    method: Literal["forward", "at_head", "backward", "at_embedding"]  # of the pass
    layer: int  # the head counts as the one after the last, and the embedding as -1

    @property
    def name(self) -> str:
        return f"{self.method}{max(self.layer, 0)}"


class Walker:
    """What a walk asks of its pass, besides the work at each step."""

    label: ClassVar[str]  # in a plan and beside the progress bar
    kind: ClassVar[str]  # of its results in the cache
    changes_layers: ClassVar[bool] = (
        False  # so it is also given those that the cache has, on the way to later ones
    )

    @property
    def key(self) -> object:
        return key_of(self)

    @property
    def goes_back(self) -> bool:
        return self.defines("backward")

    def defines(self, method: str) -> bool:
        """Whether it has work at such steps."""
        raise NotImplementedError

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """What two processes have found under one name."""
        return one + other

    # How the model is run.

    def samples_from(self, samples: Samples, store: Store) -> Samples:
        """Those that it walks, if they are not simply the ones that it is given."""
        return samples

    def needs(self, walk: Walk) -> Sequence[Work[Any]]:
        """The results that it reads. They are computed first, unless the cache has all of its own."""
        return ()

    def product_dtype(self, device: torch.device) -> torch.dtype:
        return torch.float32

    @property
    def streams(self) -> int:
        """How many copies of the samples go through the model side by side."""
        return 1

    # What the cache holds.

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        """Of the parts that a step leaves in the cache."""
        return [step.name] if self.defines(step.method) else []

    def lacks(self, walk: Walk, step: Step) -> bool:
        return len(walk.parts_of(step)) < len(self.part_names(walk, step))

    def is_done(self, walk: Walk) -> bool:
        return not any(self.lacks(walk, step) for step in walk.steps)

    def resume_points(self, walk: Walk) -> Mapping[int, str]:
        """The layers whose inputs are cached too, each with what they depend on."""
        return {}

    def shared(self) -> Walker:
        """The pass under whose key the parts are cached. Several can share one, if a part's name tells them apart."""
        return self

    def wishes(self) -> Sequence[Hashable] | None:
        """What a pass with the same `shared` can do for this one on its way. None if it cannot do anything."""
        return None


class Walk:
    cached: CachedResult  # once it runs

    def __init__(self, layer_pass: Walker, store: Store, ctx: Context, samples: Samples) -> None:
        self.layer_pass, self.store, self.ctx = layer_pass, store, ctx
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
        """The one object that `make` gives for this walk. A pass is frozen, so it keeps nothing itself."""
        if make not in self._states:
            self._states[make] = make(self)
        state: T = self._states[make]
        return state

    def part(self, name: str) -> Part | None:
        """All processes must ask for the same parts in the same order."""
        if name not in self._parts:
            self._parts[name] = self.cached.get(name)
        return self._parts[name]

    def parts_of(self, step: Step) -> list[Part]:
        """Those that the cache has."""
        parts = map(self.part, self.layer_pass.part_names(self, step))
        return [part for part in parts if part]

    def keep(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> Part:
        """Caches what all processes have alike."""
        self._parts[name] = part = self.cached.put(name, tensors, notes)
        return part

    def combined(self, findings: Findings) -> dict[str, torch.Tensor]:
        """Of all processes."""
        own = {
            str(name): torch.as_tensor(value).detach().cpu().contiguous()
            for name, value in findings.items()
        }
        totals: dict[str, torch.Tensor] = {}
        for share in self.ctx.peers.gather(own):
            for name, value in share.items():
                totals[name] = (
                    self.layer_pass.combine(name, totals[name], value) if name in totals else value
                )
        return totals

    @cached_property
    def data_digest(self) -> str:
        """A Hub dataset is known by its samples alone, so those that the weights were calibrated on count too."""
        samples, calibration = self.given_samples, calibration_of(self.store)
        kinds = [sample.kind for sample in samples.drawn.result()]
        return digest_of(samples.digest(), kinds, (calibration or samples).digest())

    def outline(self) -> str:
        """Passes that grant each other's wishes are one piece of work."""
        is_shared = self.layer_pass.wishes() is not None
        key = (
            self._key
            if is_shared
            else self.ctx.key(self.layer_pass.kind, self.layer_pass.key, self.model.source_config)
        )
        return key.outline(self.given_samples.options)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Its parts can be read and kept only meanwhile."""
        with self._key.opened(self.data_digest) as self.cached:
            yield
