"""The solver's pass. It caches each solution as it is found, so nothing is ever solved twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Cost, Work
from stages.data.samples import Samples
from stages.models.model import model_of
from stages.numerics.products import fast_dtype
from stages.passes.first_tokens import with_openings
from stages.passes.footprint import layers_with_saved_streams
from stages.passes.layer_pass import Pass
from stages.passes.method import Method, Request
from stages.passes.sensitivity import Gradients
from stages.passes.solutions import Solutions, stored_layout, with_wishes
from stages.passes.walk import Step, Walk

if TYPE_CHECKING:
    from stages.passes.visits import HeadVisit, LayerVisit

_ADVICE = {"starved": " Such a layer stays near plain rounding: raise data.samples."}
PART_HEADER_BYTES = 4096  # for a part's header, and the unused end of its last block on the disk


@dataclass(frozen=True)
class Solved:
    solutions: Mapping[Request, Part]
    records: Sequence[Part]  # of what was seen in each layer, and then in the head


@dataclass(frozen=True)
class Solving(Pass):
    """Solves the requests, each while the walk is at its layer. Its result is `Solved`."""

    method: Method
    requests: tuple[Request, ...]

    label = "solve"
    kind = "solutions"
    changes_layers = True  # a sequential walk puts cached solutions into the layers that it passes

    def forward(self, layer: LayerVisit) -> None:
        from stages.passes.solver_steps import solve_layer

        solve_layer(layer, layer.walk.state(self._solutions))

    def at_head(self, head: HeadVisit) -> None:
        from stages.passes.solver_steps import solve_head

        solve_head(head, head.walk.state(self._solutions))

    def result(self, walk: Walk) -> Solved:
        wanted = walk.state(self._solutions)
        solutions = {}
        for request in self.requests:
            if part := wanted.solution(request):
                solutions[request] = part
        records = []
        for layer in wanted.recorded_layers:
            if part := wanted.record(layer):
                records.append(part)
        if self.requests:  # a walk without any only measures inputs, for the importance matrix
            _warn_of_troubles([*solutions.values(), *records], walk.ctx)
        return Solved(solutions, records)

    def _solutions(self, walk: Walk) -> Solutions:
        return Solutions(walk, self.method, self.requests)

    # How the model is run.

    def samples_from(self, samples: Samples, store: Store) -> Samples:
        """With `openings`, adds samples that are only a first token."""
        return with_openings(samples, model_of(store).table) if self.method.openings else samples

    def needs(self, walk: Walk) -> Sequence[Work[Any]]:
        """The backward pass, if a part of the method reads gradients.

        `tokens` weighs the tokens of a Hessian by them. With `rows`, a weight's later rows make up
        for the errors of its earlier ones, which takes the moments of its outputs' gradients.
        """
        has_rows = any(request.solver.rows for request in with_wishes(self.requests, walk))
        if self.method.tokens or has_rows:
            return [Gradients().plan(walk.store, walk.ctx)]
        return []

    def product_dtype(self, device: torch.device) -> torch.dtype:
        return fast_dtype(device) if self.method.bfloat16 else torch.float32

    @property
    def streams(self) -> int:
        """`drift` aims at the float model's outputs, so the samples also go through that model."""
        return 2 if self.method.drift else 1

    # What the cache holds. A part's name says what it depends on, so walks can share a result.

    def shared(self) -> Solving:
        """The pass under whose key the parts are cached.

        Sequential walks share a key if they have the same requests for the first layer: otherwise
        no part of one could serve the other. Other walks of one method always share it.
        """
        if not self.method.sequential:
            return replace(self, requests=())
        first_layer = tuple(request for request in self.requests if request.layer == 0)
        return replace(self, requests=first_layer)

    def wishes(self) -> Sequence[Hashable] | None:
        """The requests, unless the walk is sequential: then a solution depends on the others."""
        return None if self.method.sequential else self.requests

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        wanted = walk.state(self._solutions)
        if step.layer not in wanted.recorded_layers:
            return []
        requests = wanted.own_requests(step.layer)
        solutions = [wanted.names.of_solution(request) for request in requests]
        return [*solutions, wanted.names.of_record(step.layer)]

    def lacks(self, walk: Walk, step: Step) -> bool:
        """Whether a step lacks a part, wishes included: a walk that is made serves those too."""
        if super().lacks(walk, step):
            return True
        return bool(walk.state(self._solutions).missing(step.layer))

    def is_done(self, walk: Walk) -> bool:
        """Whether the cache has this job's own parts. Wishes alone do not start a walk."""
        return not any(Pass.lacks(self, walk, step) for step in walk.steps)

    def resume_points(self, walk: Walk) -> Mapping[int, str]:
        """A layer's inputs depend on what the results of the layer before it depend on."""
        # A layer's link is a digest of the method and, if sequential, of all requests through it.
        links = walk.state(self._solutions).names.links
        layers = layers_with_saved_streams(walk.ctx, walk.model)
        return {layer: links[layer - 1] for layer in layers}

    # Estimates.

    def cost(self, walk: Walk) -> Cost:
        requests = with_wishes(self.requests, walk)
        has_vectors = any(request.solver.rounding.encoding.grid.width > 1 for request in requests)
        cost = walk.footprint.solve(self.method, has_vectors, seconds=partial(self._seconds, walk))
        return replace(cost, cached=partial(self._cached_bytes, walk))

    def _seconds(self, walk: Walk) -> dict[Hashable, float]:
        wanted = walk.state(self._solutions)
        return walk.duration.solve(self.method, wanted.requests, wanted.infos)

    def _cached_bytes(self, walk: Walk) -> dict[Hashable, float]:
        wanted = walk.state(self._solutions)
        streams = len(layers_with_saved_streams(walk.ctx, walk.model)) * self.streams
        states = 4 * streams * walk.samples.all_tokens * walk.model.table.sizes.hidden
        # For each weight: a float32 sum of squares for each input channel, and room for a header.
        records = sum(4 * info.shape[1] + 256 for info in wanted.infos.values())
        pieces: dict[Hashable, float] = {"walk": states + records}
        for request in wanted.requests:
            set_bytes = 0
            for name in request.sets[0]:  # any further sets are other experts', of the same shapes
                layout = stored_layout(wanted.infos[name], request.solver)
                for shape, dtype in layout.values():
                    set_bytes += math.prod(shape) * dtype.itemsize
            pieces[request] = len(request.sets) * set_bytes + PART_HEADER_BYTES
        return pieces


def _warn_of_troubles(parts: Iterable[Part], ctx: Context) -> None:
    """Gives one warning for each kind of note that the parts have."""
    troubles = defaultdict(list)
    for part in parts:
        for kind, note in part.notes:
            troubles[kind].append(note)
    for kind, notes in troubles.items():
        where = f"in {len(notes)} places (the manifest lists them)"
        advice = _ADVICE.get(kind, "")
        ctx.warn(f"{kind.capitalize()}, {where}: {notes[0]}.{advice}", {kind: notes})
