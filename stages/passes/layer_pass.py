"""What a pass is: the way for a stage to see data go through the model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Cost, Work
from stages.data.samples import SAMPLES, Samples
from stages.passes.walk import Findings, Walk, Walker

if TYPE_CHECKING:
    from stages.passes.visits import BackVisit, EmbeddingVisit, HeadVisit, LayerVisit


@dataclass(frozen=True)
class Pass(Walker):
    """One walk of the samples through the model, a layer at a time.

    Its fields are its key in the cache. `plan`, `forward`, `backward`, `combine` and `cost` are
    public. The rest is for our own passes.
    """

    def __init_subclass__(cls) -> None:
        # Neither is inherited: a subclass that does not set them gets these defaults.
        cls.label = vars(cls).get("label", cls.__name__)
        cls.kind = vars(cls).get("kind", "passes")

    def plan(self, store: Store, ctx: Context, samples: Samples | None = None) -> Work[Any]:
        """Plans the pass over the store as it is now. It runs only if an output depends on it."""
        is_ours = type(self).__module__.startswith("stages.")
        if not is_ours and store != ctx.received:  # the key would not say how it was changed
            raise UserError(
                f"stages.{ctx.node.name} changes tensors before it plans its pass {self.label}. "
                "Plan the pass first, or make the change in a stage of its own."
            )
        for name in vars(self):
            if hasattr(Pass, name) or name in ("label", "kind"):
                raise UserError(
                    f"The pass {type(self).__name__} has a field {name}, as each Pass does. "
                    "Rename it."
                )
        walk = Walk(self, store.copy(), ctx, samples or SAMPLES.require(store))
        compute = partial(self._compute, walk)
        return Work(
            self.label,
            compute,
            *walk.inputs,
            cost=self.cost(walk),
            key=walk.outline,
            wishes=self.wishes(),
        )

    def forward(self, layer: LayerVisit) -> Findings | None:
        """Is called for each layer that the cache lacks, from the first to the last.

        It may call `layer.run` once, with its watchers. If it does not, the driver runs the layer
        where a later step needs that. What it returns is joined over the processes by `combine`,
        and cached.
        """
        return None

    def backward(self, layer: BackVisit) -> Findings | None:
        """Is called for each layer from the last to the first, if a pass defines it."""
        return None

    def cost(self, walk: Walk) -> Cost:
        """The cost of running the layers, without what the pass itself holds or computes."""
        if self.goes_back:
            return walk.footprint.sensitivity(seconds=walk.duration.sensitivity)
        return walk.footprint.forward(seconds=walk.duration.forward)

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Pass, method)

    # The other steps of a walk.

    def at_head(self, head: HeadVisit) -> Findings | None:
        """Is called after the last layer."""
        return None

    def at_embedding(self, embedding: EmbeddingVisit) -> Findings | None:
        """Is called last on the way back."""
        return None

    def result(self, walk: Walk) -> Any:
        """For each layer, what was found on the way there and on the way back."""
        by_layer: list[dict[str, torch.Tensor]] = [{} for _ in range(walk.layers)]
        for step in walk.steps:
            for part in walk.parts_of(step):
                for name, entry in part.tensors.items():
                    by_layer[step.layer][name] = entry.read()
        return by_layer

    def _compute(self, walk: Walk) -> Any:
        with walk.opened():
            if not self.is_done(walk):
                from stages.passes.driver import drive

                drive(walk)
            return self.result(walk)
