"""Finds the matrices of a converter's float file among a model's weights, by their values.

A digest of each row, and failing that of each column, shows how rows were reordered, joined, split or stacked. Of a
tensor's name only its layer counts, and whether it is the head. One tensor is held at a time.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.matches import Match, layer_in
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.quantized import Quantized
from stages.sources.weights import in_row_blocks
from stages.targets.layout import spot_of

Digests = Any  # a numpy array of uint64, with one for each row
HEAD = "output.weight"


def weights_by_layer(store: Store) -> dict[int | None, list[WeightInfo]]:
    """The float weights of the language model. Those that draft further tokens are numbered after its layers."""
    model, by_layer = model_of(store), defaultdict(list)
    for info in model.table.weights:
        if info.stack in ("language", "drafter") and not isinstance(store[info.weight], Quantized):
            spot = spot_of(model, info) if info.stack == "drafter" else None
            by_layer[spot.layer if spot else info.layer].append(info)
    return by_layer


def tensors_by_layer(tensors: Mapping[str, Entry]) -> dict[int | None, dict[str, Entry]]:
    by_layer: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    for name, entry in tensors.items():
        by_layer[layer_in(name)][name] = entry
    return by_layer


def matrices_in(entry: Entry) -> list[Entry]:
    """A tensor with more than two axes is a stack of them."""
    if len(entry.shape) == 2:
        return [entry]
    flat = (
        entry.reshape(math.prod(entry.shape[:-2]), *entry.shape[-2:])
        if len(entry.shape) > 3
        else entry
    )
    return [flat.narrow(0, index, 1).reshape(*flat.shape[1:]) for index in range(flat.shape[0])]


class LayerMatcher:
    """Values are compared in `dtype`, which is the coarsest that the file has."""

    def __init__(self, store: Store, infos: Sequence[WeightInfo], dtype: torch.dtype) -> None:
        self._store, self._dtype, self._table = store, dtype, model_of(store).table
        self._infos = [info for info in infos if len(info.shape) == 2]
        of_entries = {
            entry: self._row_digests(entry)
            for entry in {store[info.weight] for info in self._infos}
        }
        self._digests = {info: of_entries[store[info.weight]] for info in self._infos}
        rows = np.concatenate([np.empty(0, np.uint64), *self._digests.values()])
        owners = np.repeat(np.arange(len(self._infos)), [info.shape[0] for info in self._infos])
        rising = np.argsort(rows, kind="stable")
        self._rows, self._owners = rows[rising], owners[rising]
        self.used: set[WeightInfo] = set()

    def match(self, name: str, entry: Entry) -> Match | None:
        matrices = matrices_in(entry)
        digests = [self._row_digests(matrix) for matrix in matrices]
        match = next(filter(None, self._attempts(name, matrices, digests)), None)
        if match:
            self.used.update(match.tensor(name, entry.shape, self._table).weights)
        return match

    def _attempts(
        self, name: str, matrices: list[Entry], digests: list[Digests]
    ) -> Iterator[Match | None]:
        """The cheapest first."""
        if len(matrices) > 1:
            yield self._as_experts(name, digests)
        yield self._by_rows(name, np.concatenate(digests))
        if len(matrices) == 1:
            yield self._by_columns(matrices[0])
        columns = np.concatenate([self._column_digests(matrix) for matrix in matrices])
        if transposed := self._by_rows(name, columns):
            yield (
                replace(transposed, transposed_runs=len(matrices))
                if len(transposed.members) == 1
                else None
            )

    def _as_experts(self, name: str, digests: list[Digests]) -> Match | None:
        """All must be made as the first is, and stand in the order of their numbers."""
        first = self._by_rows(name, digests[0])
        members = [self._table.by_name[member] for member in first.members] if first else []
        if (
            not first
            or any(info.expert != 0 for info in members)
            or len(digests) != self._table.sizes.experts
        ):
            return None
        for expert, wanted in enumerate(digests):
            own = np.concatenate(
                [self._digests[self._table.of_expert(info, expert)] for info in members]
            )
            if not np.array_equal(own if first.order is None else own[list(first.order)], wanted):
                return None
        return replace(first, experts=len(digests))

    def _by_rows(self, name: str, digests: Digests) -> Match | None:
        starts: Any = np.searchsorted(self._rows, digests, "left")
        ends: Any = np.searchsorted(self._rows, digests, "right")
        if (starts == ends).any():
            return None
        unmistakable = {
            self._infos[owner] for owner in np.unique(self._owners[starts[ends - starts == 1]])
        }
        members, is_missing = [], np.ones(len(digests), bool)
        while is_missing.any():
            row = int(is_missing.argmax())
            holders = [self._infos[owner] for owner in self._owners[starts[row] : ends[row]]]
            members.append(min(holders, key=lambda info: self._rank(info, name, unmistakable)))
            is_missing &= ~np.isin(digests, self._digests[members[-1]])
        is_certain = all(info in unmistakable or info.layer is None for info in members)
        own = np.concatenate([self._digests[info] for info in members])
        return _match_of(members, own, digests, axis=0, is_certain=is_certain)

    def _rank(self, info: WeightInfo, name: str, unmistakable: set[WeightInfo]) -> tuple[bool, ...]:
        """Among the weights that have the same row, the lowest is taken."""
        return info not in unmistakable, (info.kind == "head") != (name == HEAD), info in self.used

    def _by_columns(self, matrix: Entry) -> Match | None:
        digests = self._column_digests(matrix)
        for info in self._infos:
            if info.shape == matrix.shape and info not in self.used:
                own = self._column_digests(self._store[info.weight])
                if match := _match_of([info], own, digests, axis=1, is_certain=True):
                    return match
        return None

    def _row_digests(self, matrix: Entry) -> Digests:
        return np.concatenate([self._digests_of(block.read()) for block in in_row_blocks(matrix)])

    def _column_digests(self, matrix: Entry) -> Digests:
        return self._digests_of(matrix.read().T)

    def _digests_of(self, rows: torch.Tensor) -> Digests:
        as_bytes = rows.to(self._dtype).contiguous().view(torch.uint8).numpy()
        return np.fromiter(map(xxhash.xxh3_64_intdigest, as_bytes), np.uint64, len(as_bytes))


def _match_of(
    members: list[WeightInfo], own: Digests, wanted: Digests, axis: int, is_certain: bool
) -> Match | None:
    names = tuple(info.weight for info in members)
    if np.array_equal(own, wanted):
        return Match(names, is_certain=is_certain)
    # Of equal rows, the first goes to the first, the second to the second, and so on.
    own_rising, wanted_rising = np.argsort(own, kind="stable"), np.argsort(wanted, kind="stable")
    own, wanted = own[own_rising], wanted[wanted_rising]
    occurrences = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    places = np.searchsorted(own, wanted) + occurrences
    if places.max() >= len(own) or not np.array_equal(own[places], wanted):
        return None
    order = np.empty(len(wanted), np.int64)
    order[wanted_rising] = own_rising[places]
    has_equal_rows = bool((own[1:] == own[:-1]).any())
    return Match(
        names, order=tuple(order.tolist()), axis=axis, is_certain=is_certain and not has_equal_rows
    )


def whole_matches(matches: Mapping[str, Match], store: Store) -> dict[str, Match]:
    """Those that together hold each row of their weights once. A weight can only be solved as a whole."""
    table, sharing = model_of(store).table, defaultdict(list)
    for name, match in matches.items():
        sharing[match.members].append(name)
    uses = Counter(member for members in sharing for member in members)
    whole: dict[str, Match] = {}
    for members, names in sharing.items():
        rows = list(range(sum(table.by_name[member].shape[0] for member in members)))
        taken = [
            row
            for name in names
            for row in (not matches[name].axis and matches[name].order) or rows
        ]
        if sorted(taken) == rows and all(uses[member] == 1 for member in members):
            whole |= {name: matches[name] for name in names}
    return whole


def guessed_matches(matrices: Mapping[str, Entry], store: Store) -> dict[str, Match]:
    """By shapes alone, for a plan."""
    table, unused = model_of(store).table, weights_by_layer(store)
    matches = {}
    for name, entry in matrices.items():
        experts = entry.shape[0] if entry.shape[:-2] == (table.sizes.experts,) else 0
        infos = [
            info
            for info in unused[layer_in(name)]
            if info.shape == entry.shape[1 if experts else 0 :]
            and info.expert == (0 if experts else None)
            and (info.kind == "head") == (name == HEAD)
        ]
        if infos:
            unused[layer_in(name)].remove(infos[0])
            matches[name] = Match((infos[0].weight,), experts)
    return matches
