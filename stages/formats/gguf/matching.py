"""Finds the matrices of a converter's float file among a model's weights, by their values.

A digest of each row, and failing that of each column, shows how rows were reordered, joined, split
or stacked. Of a tensor's name only its layer counts, and whether it is the head. One tensor is held
at a time.

Where rows are equal, several matches may give the same values. The one that is taken is then not
*certain*: it might be wrong for other values, so a job that changes those weights is refused.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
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
    """The float weights of the language model, by layer.

    Those that draft further tokens are numbered after its layers.
    """
    model = model_of(store)
    by_layer = defaultdict(list)
    for info in model.table.weights:
        if info.stack not in ("language", "drafter") or isinstance(store[info.weight], Quantized):
            continue
        spot = spot_of(model, info) if info.stack == "drafter" else None
        layer = spot.layer if spot else info.layer
        by_layer[layer].append(info)
    return by_layer


def tensors_by_layer(tensors: Mapping[str, Entry]) -> dict[int | None, dict[str, Entry]]:
    by_layer: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    for name, entry in tensors.items():
        by_layer[layer_in(name)][name] = entry
    return by_layer


def matrices_in(entry: Entry) -> list[Entry]:
    """The matrices in a tensor. One with more than two axes is a stack of them."""
    if len(entry.shape) == 2:
        return [entry]
    count = math.prod(entry.shape[:-2])
    shape = entry.shape[-2:]
    if len(entry.shape) > 3:
        entry = entry.reshape(count, *shape)
    return [entry.narrow(0, index, 1).reshape(*shape) for index in range(count)]


class LayerMatcher:
    """Finds the file's matrices of one layer among that layer's weights.

    Values are compared in `dtype`, which is the coarsest that the file has. `used` gathers the
    weights that are matched so far. Later matches prefer others, and the caller checks the file's
    unmatched tensors against the rest.
    """

    def __init__(self, store: Store, infos: Sequence[WeightInfo], dtype: torch.dtype) -> None:
        self._store = store
        self._dtype = dtype
        self._table = model_of(store).table
        self._infos = [info for info in infos if len(info.shape) == 2]
        entries = {store[info.weight] for info in self._infos}  # so a tied one is read once
        by_entry = {entry: self._row_digests(entry) for entry in entries}
        self._digests = {info: by_entry[store[info.weight]] for info in self._infos}
        # An index to search in: the digests of all rows, sorted, and each one's place in `_infos`.
        rows = np.concatenate([np.empty(0, np.uint64), *self._digests.values()])
        owners = np.repeat(np.arange(len(self._infos)), [info.shape[0] for info in self._infos])
        rising = np.argsort(rows, kind="stable")
        self._rows = rows[rising]
        self._owners = owners[rising]
        self.used: set[WeightInfo] = set()

    def match(self, name: str, entry: Entry) -> Match | None:
        """How a tensor of the file is made of the weights, which then count as `used`."""
        matrices = matrices_in(entry)
        digests = [self._row_digests(matrix) for matrix in matrices]
        for match in self._attempts(name, matrices, digests):
            if match:
                self.used.update(match.tensor(name, entry.shape, self._table).weights)
                return match
        return None

    def _attempts(
        self, name: str, matrices: list[Entry], digests: list[Digests]
    ) -> Iterator[Match | None]:
        """Yields the outcome of each way to match, the cheapest first."""
        if len(matrices) > 1:
            yield self._as_experts(name, digests)
        yield self._by_rows(name, np.concatenate(digests))
        if len(matrices) == 1:
            yield self._by_columns(matrices[0])
        columns = np.concatenate([self._column_digests(matrix) for matrix in matrices])
        # If the tensor's columns are a weight's rows, the converter has transposed it.
        transposed = self._by_rows(name, columns)
        if transposed and len(transposed.members) == 1:
            yield replace(transposed, transposed_runs=len(matrices))

    def _as_experts(self, name: str, digests: list[Digests]) -> Match | None:
        """Matches a stack of experts, given each matrix's digests.

        All must be made as the first is, and stand in the order of their numbers.
        """
        first = self._by_rows(name, digests[0])
        if not first or len(digests) != self._table.sizes.experts:
            return None
        members = [self._table.by_name[member] for member in first.members]
        if any(info.expert != 0 for info in members):
            return None
        for expert, wanted in enumerate(digests):
            weights = [self._table.of_expert(info, expert) for info in members]
            rows = np.concatenate([self._digests[info] for info in weights])
            if first.order is not None:
                rows = rows[list(first.order)]
            if not np.array_equal(rows, wanted):
                return None
        return replace(first, experts=len(digests))

    def _by_rows(self, name: str, digests: Digests) -> Match | None:
        """Matches a tensor whose rows are all rows of the layer's weights."""
        # For each of its rows, the stretch of the index that has the same digest.
        starts: Any = np.searchsorted(self._rows, digests, "left")
        ends: Any = np.searchsorted(self._rows, digests, "right")
        if (starts == ends).any():
            return None
        # A weight is unmistakable if it has one of these rows, and that row is nowhere else.
        unique_rows = starts[ends - starts == 1]
        unmistakable = {self._infos[owner] for owner in np.unique(self._owners[unique_rows])}
        members = []
        is_missing = np.ones(len(digests), bool)
        while is_missing.any():
            row = int(is_missing.argmax())  # the first that no member has yet
            holders = [self._infos[owner] for owner in self._owners[starts[row] : ends[row]]]
            member = min(holders, key=lambda info: self._rank(info, name, unmistakable))
            members.append(member)
            is_missing &= ~np.isin(digests, self._digests[member])
        # Outside the layers, the embedding and the head may have the same rows. `_rank` tells those
        # apart by the tensor's name.
        is_certain = all(info in unmistakable or info.layer is None for info in members)
        available = np.concatenate([self._digests[info] for info in members])
        return _match_of(members, available, digests, axis=0, is_certain=is_certain)

    def _rank(self, info: WeightInfo, name: str, unmistakable: set[WeightInfo]) -> tuple[bool, ...]:
        """Orders the weights that have the same row. The lowest is taken."""
        is_doubtful = info not in unmistakable
        has_other_role = (info.kind == "head") != (name == HEAD)
        return is_doubtful, has_other_role, info in self.used

    def _by_columns(self, matrix: Entry) -> Match | None:
        """Matches a matrix that is one weight with its columns in another order."""
        digests = self._column_digests(matrix)
        for info in self._infos:
            if info.shape == matrix.shape and info not in self.used:
                available = self._column_digests(self._store[info.weight])
                if match := _match_of([info], available, digests, axis=1, is_certain=True):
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
    members: list[WeightInfo], available: Digests, wanted: Digests, axis: int, is_certain: bool
) -> Match | None:
    """Finds the order in which the members' rows or columns give the wanted ones, if any does.

    `available` has the digests of the members' joined rows or columns, and `wanted` those of the
    file's tensor. The order is such that available[order] == wanted.
    """
    names = tuple(info.weight for info in members)
    if np.array_equal(available, wanted):
        return Match(names, is_certain=is_certain)
    available_rising = np.argsort(available, kind="stable")
    wanted_rising = np.argsort(wanted, kind="stable")
    available = available[available_rising]
    wanted = wanted[wanted_rising]
    # Of equal rows, the first goes to the first, the second to the second, and so on.
    equal_before = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    places = np.searchsorted(available, wanted) + equal_before
    if places.max() >= len(available) or not np.array_equal(available[places], wanted):
        return None
    order = np.empty(len(wanted), np.int64)
    order[wanted_rising] = available_rising[places]
    has_equal_rows = bool((available[1:] == available[:-1]).any())
    return Match(
        names, order=tuple(order.tolist()), axis=axis, is_certain=is_certain and not has_equal_rows
    )


def whole_matches(matches: Mapping[str, Match], store: Store) -> dict[str, Match]:
    """Keeps the matches that together hold each row of their weights once.

    A weight can only be solved as a whole.
    """
    table = model_of(store).table
    by_members: dict[tuple[str, ...], dict[str, Match]] = defaultdict(dict)
    for name, match in matches.items():
        by_members[match.members][name] = match
    uses = Counter(chain.from_iterable(by_members))  # in how many such sets each weight is
    whole: dict[str, Match] = {}
    for members, sharing in by_members.items():
        row_count = sum(table.by_name[member].shape[0] for member in members)
        all_rows = list(range(row_count))
        taken: list[int] = []
        for match in sharing.values():
            if match.order and match.axis == 0:
                taken += match.order
            else:
                taken += all_rows
        if sorted(taken) == all_rows and all(uses[member] == 1 for member in members):
            whole |= sharing
    return whole


def guessed_matches(matrices: Mapping[str, Entry], store: Store) -> dict[str, Match]:
    """Matches by shapes alone, for a plan: each matrix takes the first unused weight that fits."""
    table = model_of(store).table
    unused = weights_by_layer(store)
    matches = {}
    for name, entry in matrices.items():
        is_stacked = entry.shape[:-2] == (table.sizes.experts,)
        experts = entry.shape[0] if is_stacked else 0
        shape = entry.shape[1:] if is_stacked else entry.shape
        expert = 0 if is_stacked else None  # a match names the first
        candidates = unused[layer_in(name)]
        for info in candidates:
            has_same_role = (info.kind == "head") == (name == HEAD)
            if info.shape == shape and info.expert == expert and has_same_role:
                matches[name] = Match((info.weight,), experts)
                candidates.remove(info)
                break
    return matches
