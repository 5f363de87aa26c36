"""Rotations that are folded into the weights. They spread outliers, so that the weights round better."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

from pipeline.context import Context
from pipeline.entry import concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.models.kv_scales import KV
from stages.models.model import (
    is_quantized,
    is_tied,
    model_of,
    published_experts,
    refuse_quantized,
    unknown_tensors,
    whole_model_of,
)
from stages.models.provenance import ROTATED, provenance_of, record
from stages.models.table import Table, WeightInfo
from stages.numerics.rotation import rotate_vectors
from stages.passes.footprint import placed
from stages.sources.weights import finite, in_row_blocks

Rotation = Literal["auto", "none", "values", "stream"]
"""The stream's comes with that of the values. Auto is whichever is free."""

_NORMS = ("input_layernorm", "post_attention_layernorm")  # before attention, and before the MLP
TOLERANCE = 1e-3  # of the logits' spread; both sides run in float32


class ChangedByRotation(UserError):
    """The model would no longer compute what it did."""


@dataclass(frozen=True)
class _Change:
    """Of one tensor, in float32."""

    name: str
    compute: Callable[..., torch.Tensor]
    norm: str | None = None  # whose weight is the second argument


def rotate(store: Store, ctx: Context, asked: Rotation) -> Context:
    """Only running the model shows whether it stays the same. A plan supposes so, and a run finds out first."""
    if asked in ("none", "auto") and published_experts(store):
        return ctx
    refuse_quantized(store, "its codes cannot be rotated")
    model, done = whole_model_of(store), provenance_of(store).rotation
    if asked in ("none", done) or done == "stream" or (done and asked == "auto"):
        return ctx
    kinds = possible_rotations(store)
    if asked != "auto" and asked not in kinds:
        raise UserError(f"quantkiln cannot rotate {ROTATED[asked]} in a {model.model_type}. Ask for auto instead.")
    kinds = [kind for kind in kinds if kind == asked or (asked == "auto" and (kind == "values" or not is_tied(store)))]
    if not kinds:
        return ctx
    if done or KV.get(store):
        raise UserError("A rotation comes after another, or after KV scales. Rotate once, before anything else.")
    before, head = store.copy(), model.vocab * model.table.sizes.hidden

    def probed() -> str | None:
        with ctx.cached_result("rotations", kinds) as cached:
            if not (part := cached.get("kind")):
                from stages.passes.sameness import logit_gap

                gaps = ((kind, logit_gap(before, rotated(before, kind, torch.float32), ctx)) for kind in kinds)
                part = cached.put("kind", {}, next((kind for kind, gap in gaps if gap <= TOLERANCE), None))
        return cast(str | None, part.notes)

    layer = sum(math.prod(info.shape) for info in model.table.by_layer[0])
    work = Work("rotate", probed, *before.values(), **placed(ctx, model, 4 * (layer + 2 * head), layer))
    kind = ctx.decided(work, lambda: kinds[0], kinds)
    if kind != kinds[0]:
        problem = f"Rotating {ROTATED[kinds[0]]} would change what this {model.model_type} computes"
        if asked != "auto":
            raise ChangedByRotation(f"{problem}. Ask for auto instead.")
        ctx.warn(f"{problem}, so that was left out.")
    if kind:
        store.update(rotated(before, kind))
        record(store, rotation=kind, untied=head if is_tied(before) and not is_tied(store) else 0)
    return ctx.after(f"rotate {kind}")


def possible_rotations(store: Store) -> list[str]:
    """By the names of the model's tensors, the most thorough first."""
    model, table = model_of(store), model_of(store).table
    if is_quantized(store):
        return []
    # Clipped values do not commute with a rotation, and the short probe may never reach the clip.
    if model.spec.clip_qkv if model.declaration else model.config.get("clip_qkv"):
        return []
    # Whatever reads the last hidden state, as an embedding model's pooling does, would get it rotated.
    is_read = "modules.json" in model.companions or unknown_tensors(store) or not model.was_saved_with_head
    found = {"stream": not is_read and _stream_changes(table), "values": list(_value_changes(table))}
    return [kind for kind, changes in found.items() if changes and table.head]


def rotated(store: Store, kind: str, dtype: torch.dtype | None = None) -> Store:
    table, result = model_of(store).table, store.copy()
    changes = [*_value_changes(table), *(_stream_changes(table) if kind == "stream" else ())]
    tables = {info.weight for info in (table.embedding, table.head) if info}
    for change in changes:
        entry, norms = result[change.name], [store[change.norm]] if change.norm else []
        blocks = in_row_blocks(entry) if change.name in tables else [entry]
        result[change.name] = concat([block.map(change.compute, *norms, dtype=torch.float32) for block in blocks])
    for name in {change.name for change in changes}:
        result[name] = finite(result[name], name, dtype or store[name].dtype)
    return result


def as_rotated_as(store: Store, source: Store, kinds: Sequence[str | None]) -> Store:
    """The source as it is, or with one of those rotations: whichever is nearest to the store."""
    table = model_of(source).table
    infos = [table.embedding, *[info for info in table.weights if info.part == "v"][:1]]
    if any(info.weight not in store or store[info.weight].shape != info.shape for info in infos):
        return source

    def distance(other: Store) -> float:
        pairs = (
            [each[info.weight].narrow(0, 0, min(256, info.shape[0])).read().float() for each in (store, other)]
            for info in infos
        )
        return sum(1 - float(torch.cosine_similarity(own.flatten(), theirs.flatten(), 0)) for own, theirs in pairs)

    possible = (rotated(source, kind, torch.float32) for kind in possible_rotations(source) if kind in kinds)
    return min([source, *possible], key=distance)


def _value_changes(table: Table) -> Iterator[_Change]:
    """Attention only mixes a head's values over tokens, so the output projection can turn them back."""
    names = {info.weight for info in table.weights}
    for layer in range(table.sizes.layers):
        parts = {info.part: info for info in table.by_layer[layer] if info.kind == "linear"}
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
    return rotate_vectors(values.transpose(axis, -1).unflatten(-1, (-1, size))).flatten(-2).transpose(axis, -1)


def _stream_changes(table: Table) -> list[_Change]:
    """An RMS norm without weights commutes with a rotation, so its weights go into the layers that read it."""
    names, hidden = {info.weight for info in table.weights}, table.sizes.hidden
    final = f"{table.layers.rpartition('.')[0]}.norm.weight"
    outside = {info.weight for info in table.by_layer[None]}
    if not table.head or outside != {table.embedding.weight, final, table.head.weight}:
        return []
    changes = [_Change(table.embedding.weight, rotate_vectors), *_folded(final, [table.head])]
    for layer in range(table.sizes.layers):
        infos = table.by_layer[layer]
        norms = [info.weight for info in infos if info.shape == (hidden,) and "layernorm" in info.name]
        if sorted(name.split(".")[-2] for name in norms) != list(_NORMS):
            return []
        writers = [info for info in infos if info.is_linear and info.part in ("out", "down")]
        readers = [
            info for info in infos if info.is_linear and info.part not in ("out", "down") and info.shape[1] == hidden
        ]
        changes += _folded(min(norms), [info for info in readers if "attn" in info.name])
        changes += _folded(max(norms), [info for info in readers if "attn" not in info.name])
        changes += [_Change(info.weight, partial(_by_heads, hidden, 0)) for info in writers if info.shape[0] == hidden]
        changes += [_Change(info.bias, rotate_vectors) for info in writers if info.bias in names]
    return changes


def _folded(norm: str, readers: Sequence[WeightInfo]) -> list[_Change]:
    ones = _Change(norm, lambda weight: torch.ones_like(weight, dtype=torch.float32))
    return [
        ones,
        *(_Change(info.weight, lambda weight, gains: rotate_vectors(weight.float() * gains), norm) for info in readers),
    ]
