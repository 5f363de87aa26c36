"""Rotations that are folded into the weights. They spread outliers, so that the weights round better."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, cast

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.models.kv_scales import KV
from stages.models.model import (
    Model,
    is_quantized,
    is_tied,
    model_of,
    published_experts,
    refuse_quantized,
    unknown_tensors,
    whole_model_of,
)
from stages.models.provenance import ROTATED, provenance_of, record
from stages.passes.footprint import placed
from stages.sources.weights import finite
from stages.transforms.folding import value_pairs, with_rotated_stream, with_rotated_values
from stages.transforms.stream_layout import StreamLayout, stream_layout

Rotation = Literal["auto", "none", "values", "stream"]
"""The stream's comes with that of the values, where they can be rotated. Auto is whichever is free."""

TOLERANCE = 1e-3  # of the logits' spread; both sides run in float32


class ChangedByRotation(UserError):
    """The model would no longer compute what it did."""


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
        raise UserError(
            f"quantkiln cannot rotate {ROTATED[asked]} in a {model.model_type}. Ask for auto instead."
        )
    if asked != "auto":
        kinds = [asked]
    elif "stream" in kinds and (is_tied(store) or has_drafter(store) or model.is_laid_out_by_file):
        kinds.remove("stream")
    if (
        asked == "auto"
        and model.is_laid_out_by_file
        and any(v.bias in store for v, _ in value_pairs(model.table))
    ):
        return ctx  # the output will have that file's biases, as it will its norms
    if not kinds:
        return ctx
    if done or KV.get(store):
        raise UserError(
            "A rotation comes after another, or after KV scales. Rotate once, before anything else."
        )
    before, head = store.copy(), model.vocab * model.table.sizes.hidden
    key = ctx.key("rotations", kinds)

    def probed() -> str | None:
        with key.opened() as cached:
            if not (part := cached.get("kind")):
                from stages.passes.sameness import logit_gap

                gaps = (
                    (kind, logit_gap(before, rotated(before, kind, torch.float32), ctx))
                    for kind in kinds
                )
                part = cached.put(
                    "kind", {}, next((kind for kind, gap in gaps if gap <= TOLERANCE), None)
                )
        return cast(str | None, part.notes)

    layer = sum(math.prod(info.shape) for info in model.table.by_layer[0])
    cost = placed(ctx, model, 4 * (layer + 2 * head), layer)
    kind = ctx.decided(
        Work("rotate", probed, *before.values(), cost=cost, key=key.outline), kinds[0], caveats=()
    )
    if kind != kinds[0]:
        problem = f"Rotating {ROTATED[kinds[0]]} would change what this {model.model_type} computes"
        if asked != "auto":
            raise ChangedByRotation(f"{problem}. Ask for auto instead.")
        ctx.warn(f"{problem}, so that was left out.")
    if kind == "stream" and (layout := stream_layout(model)):
        _warn_of_other_parts(layout, ctx)
    if kind:
        store.update(rotated(before, kind))
        record(store, rotation=kind, untied=head if is_tied(before) and not is_tied(store) else 0)
    return ctx.after(f"rotate {kind}")


def _warn_of_other_parts(layout: StreamLayout, ctx: Context) -> None:
    if layout.drafter:
        ctx.warn(
            "The layers that draft further tokens can follow the rotated stream only approximately. The model's "
            "answers do not depend on them, but an engine may accept fewer of their drafts."
        )
    if layout.has_tower:
        ctx.warn(
            "The vision tower is rotated with the stream. No mmproj file of the unrotated model fits this one."
        )


def possible_rotations(store: Store) -> list[str]:
    """By the names of the model's tensors, the most thorough first."""
    model = model_of(store)
    if is_quantized(store) or not model.table.head:
        return []
    # Clipped values do not commute with a rotation, and the short probe may never reach the clip.
    if model.spec.clip_qkv if model.declaration else model.config.get("clip_qkv"):
        return []
    # Whatever else reads or writes the stream would not follow: an embedding model's pooling, or a tower left behind.
    is_read = "modules.json" in model.companions or not model.was_saved_with_head
    has_other_parts = unknown_tensors(store) or model.unread
    keeps_stream = is_read or has_other_parts or model.family.is_always_tied
    return [kind for kind in _foldable(model) if kind == "values" or not keeps_stream]


def _foldable(model: Model) -> list[str]:
    kinds = ["stream"] if stream_layout(model) else []
    return [*kinds, "values"] if any(value_pairs(model.table)) else kinds


def has_drafter(store: Store) -> bool:
    """One that can follow the stream's rotation, if not exactly."""
    layout = stream_layout(model_of(store))
    return bool(layout and layout.drafter)


def rotated(store: Store, kind: str, dtype: torch.dtype | None = None) -> Store:
    model = model_of(store)
    changes = with_rotated_values(store, model.table)
    if kind == "stream" and (layout := stream_layout(model)):
        changes |= with_rotated_stream(dict(store) | changes, model, layout)
    result = store.copy()
    result.update(
        {name: finite(entry, name, dtype or store[name].dtype) for name, entry in changes.items()}
    )
    return result


def rotation_between(store: Store, source: Store, kinds: Sequence[str | None]) -> str | None:
    """The one of those rotations that brings the source nearest to the store, or None if it is nearer without."""
    table = model_of(source).table
    infos = [table.embedding, *[info for info in table.weights if info.part == "v"][:1]]
    if any(info.weight not in store or store[info.weight].shape != info.shape for info in infos):
        return None

    def distance(kind: str | None) -> float:
        other = rotated(source, kind, torch.float32) if kind else source
        pairs = (
            [
                each[info.weight].narrow(0, 0, min(256, info.shape[0])).read().float()
                for each in (store, other)
            ]
            for info in infos
        )
        return sum(
            1 - float(torch.cosine_similarity(own.flatten(), theirs.flatten(), 0))
            for own, theirs in pairs
        )

    possible = [kind for kind in _foldable(model_of(source)) if kind in kinds]
    return min([None, *possible], key=distance)
