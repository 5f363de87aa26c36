"""Rotations that are folded into the weights. They spread outliers, which helps rounding."""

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
from stages.models.table import WeightInfo
from stages.passes.footprint import placed
from stages.sources.weights import finite
from stages.transforms.folding import value_pairs, with_rotated_stream, with_rotated_values
from stages.transforms.stream_layout import stream_layout

Rotation = Literal["auto", "none", "values", "stream"]
"""What to rotate.

"stream" rotates the values too, where they can be rotated. "auto" is whichever is free. It
leaves the stream alone if that would untie the head or disturb a drafter, or if the output takes
its norms from a converter's file (`export.like`).
"""

TOLERANCE = 1e-3  # as a share of the logits' spread; both sides run in float32
_COMPARED_ROWS = 256  # of a weight, that tell how it was rotated


class ChangedByRotation(UserError):
    """The model would no longer compute what it did."""


def rotate(store: Store, ctx: Context, asked: Rotation) -> Context:
    """Rotates the store's model in place, and returns the context for the work that follows.

    Only running the model shows whether it stays the same. A plan supposes so, and a run finds out
    first.
    """
    # A model whose experts came quantized cannot be rotated, but the rest can still be quantized.
    if asked in ("none", "auto") and published_experts(store):
        return ctx
    refuse_quantized(store, "its codes cannot be rotated")
    model = whole_model_of(store)
    earlier = provenance_of(store).rotation
    if asked == "none" or _satisfies(earlier, asked):
        return ctx
    kinds = _kinds_to_try(store, model, asked)
    if not kinds:
        return ctx
    if earlier or KV.get(store):
        raise UserError(
            "A rotation comes after another, or after KV scales. Rotate once, before anything else."
        )

    before = store.copy()
    head_parameters = model.vocab * model.table.sizes.hidden
    probe = _probe(before, ctx, model, kinds, head_parameters)
    preferred = kinds[0]
    kind = ctx.decided(probe, preferred, caveats=())  # None if every rotation changes the logits
    if kind != preferred:
        problem = (
            f"Rotating {ROTATED[preferred]} would change what this {model.model_type} computes"
        )
        if asked != "auto":
            raise ChangedByRotation(f"{problem}. Ask for auto instead.")
        ctx.warn(f"{problem}, so that was left out.")
    if kind == "stream":
        _warn_of_other_parts(model, ctx)
    if kind:
        store.update(rotated(before, kind))
        was_untied = is_tied(before) and not is_tied(store)
        record(store, rotation=kind, untied=head_parameters if was_untied else 0)
    return ctx.after(f"rotate {kind}")


def _satisfies(earlier: str | None, asked: Rotation) -> bool:
    """Whether a rotation that the model already has leaves nothing to do."""
    if not earlier:
        return False
    return earlier == "stream" or asked in (earlier, "auto")


def _kinds_to_try(store: Store, model: Model, asked: Rotation) -> list[str]:
    """Lists the rotations that would answer the request, the preferred one first."""
    kinds = possible_rotations(store)
    if asked != "auto":
        if asked not in kinds:
            raise UserError(
                f"quantkiln cannot rotate {ROTATED[asked]} in a {model.model_type}. "
                "Ask for auto instead."
            )
        return [asked]

    # Auto takes only a rotation that is free.
    if "stream" in kinds and (is_tied(store) or has_drafter(store) or model.is_laid_out_by_file):
        kinds.remove("stream")
    if model.is_laid_out_by_file:
        has_value_biases = any(values.bias in store for values, _ in value_pairs(model.table))
        if has_value_biases:
            return []  # the output will take its biases, unrotated, from the converter's file
    return kinds


def _probe(
    store: Store, ctx: Context, model: Model, kinds: list[str], head_parameters: int
) -> Work[str | None]:
    """Plans the work that tries the rotations on the model. Its result is cached."""
    key = ctx.key("rotations", kinds)

    def probed() -> str | None:
        with key.opened() as cached:
            part = cached.get("kind")
            if not part:
                part = cached.put("kind", {}, _first_harmless(store, ctx, kinds))
        return cast(str | None, part.notes)

    layer_parameters = sum(math.prod(info.shape) for info in model.table.by_layer[0])
    float32_bytes = 4 * (layer_parameters + 2 * head_parameters)
    cost = placed(ctx, model, float32_bytes, layer_parameters)
    return Work("rotate", probed, *store.values(), cost=cost, key=key.outline)


def _first_harmless(store: Store, ctx: Context, kinds: Sequence[str]) -> str | None:
    """Returns the first of the rotations that leaves the model's logits as they are, if any."""
    from stages.passes.sameness import logit_gap

    for kind in kinds:
        gap = logit_gap(store, rotated(store, kind, torch.float32), ctx)
        if gap <= TOLERANCE:
            return kind
    return None


def _warn_of_other_parts(model: Model, ctx: Context) -> None:
    """Warns of what a rotated stream means for the model's drafter and its tower."""
    layout = stream_layout(model)
    if not layout:
        return
    if layout.drafter:
        ctx.warn(
            "The layers that draft further tokens can follow the rotated stream only "
            "approximately. The model's answers do not depend on them, but an engine may accept "
            "fewer of their drafts."
        )
    if layout.has_tower:
        ctx.warn(
            "The vision tower is rotated with the stream. "
            "No mmproj file of the unrotated model fits this one."
        )


def possible_rotations(store: Store) -> list[str]:
    """Lists the rotations that the names of the model's tensors allow, the most thorough first."""
    model = model_of(store)
    if is_quantized(store) or not model.table.head:
        return []
    # Clipped values do not commute with a rotation, and the short probe may never reach the clip.
    clip = model.spec.clip_qkv if model.declaration else model.config.get("clip_qkv")
    if clip:
        return []
    # Whatever else reads or writes the stream would not follow: an embedding model's pooling, which
    # sentence-transformers lists in modules.json, or a tower that was not loaded. Nor can a head be
    # untied if engines always take the embedding for it.
    has_other_readers = "modules.json" in model.companions or not model.was_saved_with_head
    has_other_parts = unknown_tensors(store) or model.unread
    if has_other_readers or has_other_parts or model.family.is_always_tied:
        return [kind for kind in _foldable(model) if kind != "stream"]
    return _foldable(model)


def _foldable(model: Model) -> list[str]:
    """Lists the rotations for which the model has the tensors."""
    kinds = []
    if stream_layout(model):
        kinds.append("stream")
    if any(value_pairs(model.table)):
        kinds.append("values")
    return kinds


def has_drafter(store: Store) -> bool:
    """Whether the model has a drafter that can follow the stream's rotation, if not exactly."""
    layout = stream_layout(model_of(store))
    return bool(layout and layout.drafter)


def rotated(store: Store, kind: str, dtype: torch.dtype | None = None) -> Store:
    """Returns a rotated copy of the store. Changed tensors get `dtype`, or keep their own."""
    model = model_of(store)
    changes = with_rotated_values(store, model.table)
    layout = stream_layout(model) if kind == "stream" else None
    if layout:
        changes |= with_rotated_stream(dict(store) | changes, model, layout)
    result = store.copy()
    for name, entry in changes.items():
        result[name] = finite(entry, name, dtype or store[name].dtype)
    return result


def rotation_between(store: Store, source: Store, kinds: Sequence[str | None]) -> str | None:
    """Returns the one of those rotations that brings the source nearest to the store.

    It returns None if the source is nearer without any. `verify` uses it to rotate the source
    alike. The embedding shows a rotated stream, and the first value projection rotated values.
    """
    model = model_of(source)
    value_projections = [info for info in model.table.weights if info.part == "v"]
    compared = [model.table.embedding, *value_projections[:1]]
    for info in compared:
        if info.weight not in store or store[info.weight].shape != info.shape:
            return None

    def distance(kind: str | None) -> float:
        candidate = rotated(source, kind, torch.float32) if kind else source
        return sum(_cosine_distance(store, candidate, info) for info in compared)

    possible = [kind for kind in _foldable(model) if kind in kinds]
    return min([None, *possible], key=distance)


def _cosine_distance(store: Store, other: Store, info: WeightInfo) -> float:
    """Compares the first rows of one weight in two stores."""
    rows = min(_COMPARED_ROWS, info.shape[0])
    ours = store[info.weight].narrow(0, 0, rows).read().float()
    theirs = other[info.weight].narrow(0, 0, rows).read().float()
    return 1 - float(torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0))
