"""Rotations that are folded into the weights. They spread outliers, so that the weights round better."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pipeline.context import Context
from pipeline.entry import Entry, concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.manifest import Manifest
from pipeline.store import Fact, Store
from pipeline.work import Work
from stages.models.kv_scales import KV
from stages.models.model import is_tied, model_of, refuse_quantized, whole_model_of
from stages.models.table import Row, Table
from stages.numerics.rotation import turned
from stages.passes.footprint import LIBRARY_BYTES
from stages.sources.weights import finite, in_row_blocks

Rotation = Literal["auto", "none", "values", "stream"]
"""The stream's comes with that of the values. Auto is whichever is free."""

ROTATED = Fact[str]("rotated", "rotate")
_NORMS = ("input_layernorm", "post_attention_layernorm")  # before attention, and before the MLP
_WORDS = {"stream": "the residual stream and each head's values", "values": "each head's values", "none": "nothing"}
TOLERANCE = 1e-3  # of the logits' spread; both sides run in float32


class ChangedByRotation(UserError):
    """The model would no longer compute what it did."""


@dataclass(frozen=True)
class _Change:
    """Of one tensor, in float32."""

    name: str
    compute: Callable[..., torch.Tensor]
    norm: str | None = None  # whose weight is the second argument


def has_rotated_stream(store: Store) -> bool:
    """In this run, or in the one that made the checkpoint."""
    earlier = Manifest.find(model_of(store).folder)
    return ROTATED.get(store) == "stream" or bool(earlier and _WORDS["stream"] in earlier.notes.get("rotated", ""))


def rotate(store: Store, ctx: Context, asked: Rotation) -> Context:
    """Only running the model shows whether it stays the same, so every tensor that might change waits for that."""
    refuse_quantized(store, "its codes cannot be rotated")
    model, kinds = whole_model_of(store), possible_rotations(store)
    if asked != "auto" and asked not in (*kinds, "none"):
        raise UserError(f"quantkiln cannot rotate {_WORDS[asked]} in a {model.model_type}. Ask for auto instead.")
    kinds = [kind for kind in kinds if kind == asked or (asked == "auto" and (kind == "values" or not is_tied(store)))]
    if not kinds or ROTATED.get(store) in (*kinds, "stream"):
        return ctx
    if ROTATED.get(store) or KV.get(store):
        raise UserError("A rotation comes after another, or after KV scales. Rotate once, before anything else.")
    before, notes = store.copy(), ctx.session.report.notes

    def probed() -> str:
        from stages.passes.sameness import logit_gap

        for kind in kinds:
            if logit_gap(before, rotated(before, kind, torch.float32), ctx) <= TOLERANCE:
                return kind
            problem = f"Rotating {_WORDS[kind]} would change what this {model.model_type} computes"
            if asked != "auto":
                raise ChangedByRotation(f"{problem}. Ask for auto instead.")
            ctx.warn(f"{problem}, so that was left out.")
            notes["rotated"] = _WORDS["none" if kind == kinds[-1] else kinds[-1]]
        return "none"

    layer = sum(math.prod(row.shape) for row in model.table.by_layer[0])
    memory = LIBRARY_BYTES + 4 * (layer + 2 * model.vocab * model.table.sizes.hidden)
    verdict = Work("rotate", probed, *before.values(), memory=memory)
    options = {kind: rotated(before, kind) for kind in kinds} | {"none": before}
    for name, entry in options[kinds[0]].items():
        if entry is not before[name]:
            store[name] = _chosen({kind: each[name] for kind, each in options.items()}, verdict)
    ROTATED.set(store, kinds[0])
    notes["rotated"] = _WORDS[kinds[0]]
    if is_tied(before) and not is_tied(store) and model.table.head:
        notes["rotated"] += f", which unties the head and adds {model.vocab * model.table.sizes.hidden:,} weights"
    return ctx.after(f"rotate {kinds}")


def possible_rotations(store: Store) -> list[str]:
    """By the names of the model's tensors, the most thorough first."""
    model, table = model_of(store), model_of(store).table
    # Clipped values do not commute with a rotation, and the short probe may never reach the clip.
    if model.spec.clip_qkv if model.declaration else model.config.get("clip_qkv"):
        return []
    found = {"stream": _stream_changes(table), "values": list(_value_changes(table))}
    return [kind for kind, changes in found.items() if changes and table.head]


def rotated(store: Store, kind: str, dtype: torch.dtype | None = None) -> Store:
    table, result = model_of(store).table, store.copy()
    changes = [*_value_changes(table), *(_stream_changes(table) if kind == "stream" else ())]
    tables = {row.weight for row in (table.embedding, table.head) if row}
    for change in changes:
        entry, norms = result[change.name], [store[change.norm]] if change.norm else []
        blocks = in_row_blocks(entry) if change.name in tables else [entry]
        result[change.name] = concat([block.map(change.compute, *norms, dtype=torch.float32) for block in blocks])
    for name in {change.name for change in changes}:
        result[name] = finite(result[name], name, dtype or store[name].dtype)
    return result


def as_rotated_as(store: Store, source: Store) -> Store:
    """The source, with whichever rotation brings it nearest to the store."""
    table = model_of(source).table
    rows = [table.embedding, *[row for row in table.rows if row.part == "v"][:1]]
    if any(row.weight not in store or store[row.weight].shape != row.shape for row in rows):
        return source

    def distance(other: Store) -> float:
        pairs = (
            [each[row.weight].narrow(0, 0, min(256, row.shape[0])).read().float() for each in (store, other)]
            for row in rows
        )
        return sum(1 - float(torch.cosine_similarity(own.flatten(), theirs.flatten(), 0)) for own, theirs in pairs)

    return min([source, *(rotated(source, kind, torch.float32) for kind in possible_rotations(source))], key=distance)


def _chosen(options: Mapping[str, Entry], verdict: Work[str]) -> Entry:
    """Only the option that the verdict names is computed, and a table still a block at a time."""

    def read(start: int, length: int, kind: str) -> torch.Tensor:
        return options[kind].narrow(0, start, length).read()

    blocks, start = [], 0
    for block in next(iter(options.values())).pieces():
        blocks.append(Entry(block.shape, block.dtype, partial(read, start, block.shape[0]), verdict))
        start += block.shape[0]
    return concat(blocks)


def _value_changes(table: Table) -> Iterator[_Change]:
    """Attention only mixes a head's values over tokens, so the output projection can turn them back."""
    names = {row.weight for row in table.rows}
    for layer in range(table.sizes.layers):
        parts = {row.part: row for row in table.by_layer[layer] if row.kind == "linear"}
        if not (parts.keys() >= {"v", "out"}) or parts["v"].shape[0] % table.sizes.kv_heads:
            continue
        size = parts["v"].shape[0] // table.sizes.kv_heads
        if parts["out"].shape[1] % size == 0:
            yield _Change(parts["out"].weight, partial(_by_heads, size, -1))
            yield from (
                _Change(name, partial(_by_heads, size, 0))
                for name in (parts["v"].weight, parts["v"].bias)
                if name in names
            )


def _by_heads(size: int, axis: int, values: torch.Tensor) -> torch.Tensor:
    return turned(values.transpose(axis, -1).unflatten(-1, (-1, size))).flatten(-2).transpose(axis, -1)


def _stream_changes(table: Table) -> list[_Change]:
    """An RMS norm without weights commutes with a rotation, so its weights go into the layers that read it."""
    names, hidden = {row.weight for row in table.rows}, table.sizes.hidden
    final = f"{table.layers.rpartition('.')[0]}.norm.weight"
    outside = {row.weight for row in table.by_layer[None]}
    if not table.head or outside != {table.embedding.weight, final, table.head.weight}:
        return []
    changes = [_Change(table.embedding.weight, turned), *_folded(final, [table.head])]
    for layer in range(table.sizes.layers):
        rows = table.by_layer[layer]
        norms = [row.weight for row in rows if row.shape == (hidden,) and "layernorm" in row.name]
        if sorted(name.split(".")[-2] for name in norms) != list(_NORMS):
            return []
        writers = [row for row in rows if row.is_linear and row.part in ("out", "down")]
        readers = [row for row in rows if row.is_linear and row.part not in ("out", "down") and row.shape[1] == hidden]
        changes += _folded(min(norms), [row for row in readers if "attn" in row.name])
        changes += _folded(max(norms), [row for row in readers if "attn" not in row.name])
        changes += [_Change(row.weight, partial(_by_heads, hidden, 0)) for row in writers if row.shape[0] == hidden]
        changes += [_Change(row.bias, turned) for row in writers if row.bias in names]
    return changes


def _folded(norm: str, readers: Sequence[Row]) -> list[_Change]:
    ones = _Change(norm, lambda weight: torch.ones_like(weight, dtype=torch.float32))
    return [ones, *(_Change(row.weight, lambda weight, gains: turned(weight.float() * gains), norm) for row in readers)]
