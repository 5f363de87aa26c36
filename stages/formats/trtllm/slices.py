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

Piece = tuple[Share, Entry]  # a rank's part of a tensor, and where it lies in the whole


def _cut(entry: Entry, share: Share) -> Entry:
    padded = pad(entry, share.axis, share.total)
    return padded.narrow(share.axis, share.start, share.length)


def rank_tensors(
    store: Store, sharding: Sharding, rank: Rank, algorithm: Algorithm
) -> dict[str, Entry]:
    """Returns the rank's layers, experts and slices, under their names in the whole model."""
    model = model_of(store)
    spec = model.spec
    share_of = cache(partial(sharding.share, spec, rank=rank))
    tensors = {}
    for stored in rank_file_tensors(model, sharding, rank):
        for info in stored.weights:
            weight = store[info.weight]
            multiple = algorithm.multiple if isinstance(weight, Quantized) else 1
            share = share_of(info.part, ffn_multiple=multiple)
            tensors[info.weight] = _cut(weight, share)
            if info.part in spec.biased:
                bias = store[info.bias]  # which is split only if the outputs are
                tensors[info.bias] = _cut(bias, share) if share.axis == 0 else bias

    heads = sharding.kv_heads(spec, rank)
    for layer in sharding.layers(spec, rank):
        for which in "qkv":
            name = kv_scale(layer, which)
            if name in store:
                tensors[name] = store[name].narrow(0, heads.start, len(heads))
    return tensors


def other_tensors(store: Store, rank: Rank) -> dict[str, Entry]:
    """Returns the rank's share of the tensors that the module table does not list.

    A drafter's are all split by rows. Those that a user's stage added go to every rank.
    """
    tensors = {}
    for name in unknown_tensors(store):
        entry = store[name]
        if name.startswith(DRAFTER):
            total = rounded_up(entry.shape[0], rank.layout.tp)
            length = total // rank.layout.tp
            entry = _cut(entry, Share(axis=0, start=rank.tp * length, length=length, total=total))
        tensors[name] = entry
    return tensors


def joined(pieces: Sequence[Piece], length: int, name: str) -> Entry:
    """Joins every rank's piece into the whole tensor, and cuts it to `length` to drop padding."""
    copies_by_start: dict[int, list[Entry]] = {}
    for share, entry in pieces:
        copies_by_start.setdefault(share.start, []).append(entry)
    parts = [_one_copy(copies_by_start[start], name) for start in sorted(copies_by_start)]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    first_share, _ = pieces[0]
    axis = first_share.axis

    whole: Entry
    if axis == 1 and len(quantized) > 1:
        whole = _side_by_side(quantized, name)
    elif axis == 1 and not quantized:
        # A large table is read in blocks of rows. Joining block by block keeps it so.
        blocks_of_parts = [part.pieces() for part in parts]
        whole = concat([concat(blocks, 1) for blocks in zip(*blocks_of_parts, strict=True)])
    else:
        whole = fuse(parts, name)
    return whole.narrow(axis, 0, length)


def _one_copy(copies: Sequence[Entry], name: str) -> Entry:
    """Returns a piece that several ranks have. If their copies differ, reading it is refused."""
    first = copies[0]
    if not isinstance(first, Quantized):
        return one_of_copies(copies, name)
    rank_parts = [copy.parts for copy in copies if isinstance(copy, Quantized)]
    parts = {part: _agreed(rank_parts, part, name) for part in first.parts}
    return first.derived(first.encoding, parts, lambda whole: whole)


def _agreed(rank_parts: Sequence[Mapping[str, Entry]], part: str, name: str) -> Entry:
    """Returns a part of a quantized weight, such as its scales, that all ranks must agree on."""
    problem = (
        f"The ranks disagree on the {part} of {name}, so they cannot be joined exactly. "
        "Start from the float model."
    )
    return common([parts[part] for parts in rank_parts], problem)


def _side_by_side(shares: Sequence[Quantized], name: str) -> Quantized:
    """Joins the shares of a quantized weight whose inputs are split.

    Scales per channel are read here, even for a plan, because they decide the encoding. If the
    ranks' differ, it is `PerRank`, with a scale for each rank's columns of a row. So it is for
    float weights that the builder will round rank by rank (`WithOriginal`).
    """
    first = shares[0]
    encoding = first.encoding
    is_per_channel = encoding.block == (1, 0)
    if is_per_channel and (isinstance(first, WithOriginal) or not _have_equal_scales(shares)):
        encoding = PerRank.of(encoding, first.shape[1])

    split_parts = ("codes", "scales", "zeros") if encoding.group else ("codes",)
    rank_parts = [share.parts for share in shares]
    parts = {}
    for part in first.parts:
        if part in split_parts:
            parts[part] = concat([share.parts[part] for share in shares], 1)
        else:
            parts[part] = _agreed(rank_parts, part, name)
    return first.joined(shares, encoding, parts, axis=1)


def _have_equal_scales(shares: Sequence[Quantized]) -> bool:
    first, *others = (share.parts["scales"] for share in shares)
    return all(torch.equal(first.read(), other.read()) for other in others)


def refuse_merged_scales(tensors: Mapping[str, Entry]) -> None:
    """Refuses a rank's share that spans several earlier ranks, each with its own scales."""
    for name, entry in tensors.items():
        if isinstance(entry, Quantized) and isinstance(entry.encoding, PerRank):
            raise UserError(
                f"The scales of {name} differ by rank, so its shares cannot be merged without "
                "rounding again. Use a multiple of the present tp and moe_tp, "
                "or convert the float model with recipe=trtllm."
            )
