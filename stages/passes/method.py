"""What the solver's walk over the model is asked to do, and how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from pipeline.digest import digest_of
from stages.models.table import FusedSet, Table, WeightInfo
from stages.numerics.gptq import Solver

# The solutions of that many experts wait in memory until all are found, and then become one file.
EXPERTS_PER_REQUEST = 16


@dataclass(frozen=True)
class Method:
    """The parts of the method that belong to the walk. `numerics/efforts.py` explains each."""

    sequential: bool = False
    drift: bool = False
    residual: bool = False
    openings: bool = False
    emphasis: bool = True
    bfloat16: bool = True
    tokens: bool = False


@dataclass(frozen=True)
class Request:
    """Weights that are to be solved in one way, and whose solution is cached as one.

    It has only their names, so that it means the same in every job on that model.
    """

    layer: int  # the head counts as the one after the last
    # The names of one fused set, such as q, k and v, or of the same set in each of several experts.
    sets: tuple[tuple[str, ...], ...]
    solver: Solver
    is_embedding: bool = False  # the head's solution will be the embedding too

    @property
    def names(self) -> list[str]:
        return list(chain.from_iterable(self.sets))

    @cached_property
    def digest(self) -> str:
        return digest_of(self.sets, repr(self.solver), self.is_embedding)


def requests_for(
    table: Table, solvers: Mapping[FusedSet, Solver], is_embedding: bool
) -> list[Request]:
    """Makes a request for each fused set. Up to EXPERTS_PER_REQUEST experts share one for a set.

    `is_embedding` says that the embedding will take the head's solution.
    """
    together = defaultdict(list)
    for members, solver in solvers.items():
        first = members[0]
        if first.expert is None:
            key: object = first.name
        else:
            parts = tuple(info.part for info in members)
            key = (first.live, first.expert // EXPERTS_PER_REQUEST, parts)
        names = tuple(info.name for info in members)
        together[layer_of(first, table), key, solver].append(names)

    requests = []
    for (layer, _, solver), sets in together.items():
        is_head = layer == table.sizes.layers
        requests.append(Request(layer, tuple(sets), solver, is_embedding and is_head))
    return requests


def layer_of(info: WeightInfo, table: Table) -> int:
    """The number of a weight's layer. The head counts as the one after the last."""
    return table.sizes.layers if info.layer is None else info.layer


def by_layer(requests: Iterable[Request], table: Table) -> list[list[Request]]:
    """Sorts requests into a list for each layer, and then one for the head."""
    layers: list[list[Request]] = [[] for _ in range(table.sizes.layers + 1)]
    for request in requests:
        layers[request.layer].append(request)
    return layers


@dataclass(frozen=True)
class PartNames:
    """The names of a walk's results in the cache."""

    # For each layer and the head: a digest of what its results depend on, besides the model and the
    # samples. In a sequential walk each covers the one before, as the links of a hash chain do.
    links: Sequence[str]

    @staticmethod
    def of(method: Method, requests: Sequence[Request], table: Table) -> PartNames:
        """In a sequential walk, a result depends on all that is solved through its own layer."""
        link = digest_of(method)
        links = []
        for layer_requests in by_layer(requests, table):
            if method.sequential:
                link = digest_of(link, [request.digest for request in layer_requests])
            links.append(link)
        return PartNames(links)

    def of_solution(self, request: Request) -> str:
        return f"{request.layer}_{digest_of(self.links[request.layer], request.digest)}"

    def of_record(self, layer: int) -> str:
        """The name of a layer's record, which says what the walk saw in it."""
        return f"{layer}_{self.links[layer]}_record"
