"""Cuts the whole model's tensors to one rank's share, and joins the shares again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial

from pipeline.entry import Entry, concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.ranks import Rank
from pipeline.store import Store
from stages.formats.trtllm.algorithms import Algorithm
from stages.formats.trtllm.names import DRAFTER, rank_file_tensors
from stages.models.kv_scales import kv_scale
from stages.models.model import model_of, unknown_tensors
from stages.models.sharding import Sharding, Share, rounded_up
from stages.numerics.quantized import Quantized, common, fuse, pad
from stages.numerics.tensorrt_rounding import WithOriginal
from stages.schemes.per_rank import PerRank
from stages.sources.weights import one_of_copies


def _cut(entry: Entry, share: Share) -> Entry:
    return pad(entry, share.axis, share.total).narrow(share.axis, share.start, share.length)


def rank_tensors(
    store: Store, sharding: Sharding, rank: Rank, algorithm: Algorithm
) -> dict[str, Entry]:
    """The rank's layers, experts and slices, under the names that they have in the whole model."""
    tensors, spec = {}, model_of(store).spec
    share_of = cache(partial(sharding.share, spec, rank=rank))
    for info in (
        info
        for stored in rank_file_tensors(model_of(store), sharding, rank)
        for info in stored.weights
    ):
        share = share_of(
            info.part,
            ffn_multiple=algorithm.multiple if isinstance(store[info.weight], Quantized) else 1,
        )
        tensors[info.weight] = _cut(store[info.weight], share)
        if info.part in spec.biased:
            tensors[info.bias] = store[info.bias] if share.axis else _cut(store[info.bias], share)
    heads = sharding.kv_heads(spec, rank)
    for layer in sharding.layers(spec, rank):
        names = [name for which in "qkv" if (name := kv_scale(layer, which)) in store]
        tensors |= {name: store[name].narrow(0, heads.start, len(heads)) for name in names}
    return tensors


def other_tensors(store: Store, rank: Rank) -> dict[str, Entry]:
    """A drafter's tensors are all split by rows. Those that a user's stage added go to every rank."""
    tensors = {name: store[name] for name in unknown_tensors(store)}
    for name, entry in tensors.items():
        if name.startswith(DRAFTER):
            total = rounded_up(entry.shape[0], rank.layout.tp)
            tensors[name] = _cut(
                entry, Share(0, rank.tp * total // rank.layout.tp, total // rank.layout.tp, total)
            )
    return tensors


def joined(pieces: Sequence[tuple[Share, Entry]], length: int, name: str) -> Entry:
    """The whole tensor, without its padding, from every rank's piece."""
    copies: dict[int, list[Entry]] = {}
    for share, entry in pieces:
        copies.setdefault(share.start, []).append(entry)
    axis, parts = pieces[0][0].axis, [_one(copies[start], name) for start in sorted(copies)]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if axis and len(quantized) > 1:
        return _side_by_side(quantized, name).narrow(1, 0, length)
    if axis and not quantized:  # a block of rows at a time, if the pieces come in blocks
        return concat(
            [concat(blocks, 1) for blocks in zip(*(part.pieces() for part in parts), strict=True)]
        ).narrow(1, 0, length)
    return fuse(parts, name).narrow(axis, 0, length)


def _one(copies: Sequence[Entry], name: str) -> Entry:
    first = copies[0]
    if not isinstance(first, Quantized):
        return one_of_copies(copies, name)
    each = [copy.parts for copy in copies if isinstance(copy, Quantized)]
    return first.derived(
        first.encoding, {part: _same(each, part, name) for part in first.parts}, lambda whole: whole
    )


def _same(each: Sequence[Mapping[str, Entry]], part: str, name: str) -> Entry:
    problem = f"The ranks disagree on the {part} of {name}, so they cannot be joined exactly. Start from the float model."
    return common([parts[part] for parts in each], problem)


def _side_by_side(shares: Sequence[Quantized], name: str) -> Quantized:
    """Scales per channel are read here: whether the ranks agree on them decides the encoding."""
    encoding, each = shares[0].encoding, [share.parts for share in shares]
    if encoding.block == (1, 0):
        first, *others = (parts["scales"] for parts in each)
        if isinstance(shares[0], WithOriginal) or not all(
            torch.equal(first.read(), other.read()) for other in others
        ):
            encoding = PerRank.of(encoding, shares[0].shape[1])
    spread = ("codes", "scales", "zeros") if encoding.group else ("codes",)
    parts = {
        part: concat([p[part] for p in each], 1) if part in spread else _same(each, part, name)
        for part in each[0]
    }
    return shares[0].joined(shares, encoding, parts, axis=1)


def refuse_merged_scales(tensors: Mapping[str, Entry]) -> None:
    for name, entry in tensors.items():
        if isinstance(entry, Quantized) and isinstance(entry.encoding, PerRank):
            raise UserError(
                f"The scales of {name} differ by rank, so its shares cannot be merged without rounding again. "
                "Use a multiple of the present tp and moe_tp, or convert the float model with recipe=trtllm."
            )
