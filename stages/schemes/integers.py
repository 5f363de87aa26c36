"""Integer weights with float activations: plain rounding, and GPTQ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from stages.engines.names import USUAL_GROUPS
from stages.models.model import Model, model_of
from stages.models.provenance import record
from stages.numerics.efforts import Effort
from stages.numerics.grids import Encoding, Grid
from stages.numerics.quantized import Quantized
from stages.numerics.tensorrt_rounding import rounded_like_tensorrt
from stages.schemes.scheme import Quantizing, Rotating
from stages.schemes.selection import Sets, matching, uneven_sets, weight_count

Bits = Literal[2, 3, 4, 5, 6, 7, 8]
GroupSize = int | Literal["auto"] | None


@dataclass(frozen=True)
class Rule:
    """Other settings for the layers that a glob matches. Later rules win."""

    match: str
    bits: Bits | None = None
    group_size: int | None = None  # -1 for one scale per channel
    symmetric: bool | None = None


def _with_rules(
    model: Model,
    usual: Encoding,
    group: int | None,
    rules: Sequence[Rule],
    head: bool = False,
    embedding: int | None = None,
) -> Sets:
    table, usual = model.table, replace(usual, block=_block(group))
    sets = dict.fromkeys(table.fused_sets, usual)
    if head:
        if table.head is None:
            raise UserError(f"{model.folder} has no head to quantize. Use quant.head=false.")
        sets[(table.head,)] = usual
    if embedding:
        sets[(table.embedding,)] = replace(usual, grid=replace(usual.grid, bits=embedding))
    for rule in rules:
        matched = [
            members for members in matching(table, rule.match, "quant.rules") if members in sets
        ]
        if not matched:
            raise UserError(
                f"quant.rules: {rule.match!r} matches only layers that stay float or draft tokens. Remove the rule."
            )
        for members in matched:
            encoding = sets[members]
            block = encoding.block if rule.group_size is None else _block(rule.group_size)
            symmetric = encoding.grid.symmetric if rule.symmetric is None else rule.symmetric
            grid = Grid("int", rule.bits or encoding.grid.bits, symmetric)
            sets[members] = replace(
                encoding, grid=grid, block=block, negative=encoding.negative and symmetric
            )
    return sets


def _in_groups(
    scheme: WeightOnly | Gptq, sets_with: Callable[[int | None], Sets], store: Store, ctx: Context
) -> Sets:
    """`auto` is the largest group that leaves the fewest weights float, and that the stages after this one take."""
    if scheme.group_size != "auto":
        return sets_with(scheme.group_size)
    options = {group: sets_with(group) for group in USUAL_GROUPS}
    excluded = scheme.left_out(store).values()
    left = {
        group: weight_count(set(uneven_sets(sets)).difference(*excluded))
        for group, sets in options.items()
    }
    group = ctx.decided(None, *sorted(options, key=left.__getitem__))
    record(store, group_size=group)
    return options[group]


def _block(group_size: int | None) -> tuple[int, int]:
    if group_size is not None and group_size <= 0 and group_size != -1:
        raise UserError(
            f"quant.group_size must be auto, above zero, or null or -1 for one scale per channel, not {group_size}."
        )
    return 1, max(group_size or 0, 0)


@dataclass(frozen=True)
class WeightOnly(Quantizing):
    """TensorRT-LLM's W8A16 and W4A16."""

    bits: Literal[4, 8] = 8
    group_size: GroupSize = None
    rules: tuple[Rule, ...] = ()

    def encodings(self, store: Store, ctx: Context) -> Sets:
        if any(rule.symmetric is False or rule.bits in (5, 6, 7) for rule in self.rules):
            raise UserError("quant.rules: zero points, and 5 to 7 bits, need quant=gptq.")
        model = model_of(store)
        usual = Encoding(Grid("int", self.bits), precision=dtype_name(model.dtype))  # type: ignore[arg-type]
        return _in_groups(
            self, lambda group: _with_rules(model, usual, group, self.rules), store, ctx
        )

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Quantized]:
        return {
            m.weight: rounded_like_tensorrt(store[m.weight], each)
            for members, each in sets.items()
            for m in members
        }


@dataclass(frozen=True)
class Gptq(Rotating):
    bits: Bits = 4
    group_size: GroupSize = "auto"
    symmetric: bool = True
    desc_act: bool = False
    head: bool = False
    rules: tuple[Rule, ...] = ()
    effort: Effort = "full"
    negative_scales: bool | None = None
    scale_precision: Literal["portable", "float16", "bfloat16", "float32"] = "portable"
    zero_range: Literal["v1", "full"] = "v1"
    embedding: Bits | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symmetric and self.zero_range != "v1":
            raise UserError(
                "quant.zero_range is for zero points. Leave it out, or set quant.symmetric=false."
            )
        if self.negative_scales and not self.symmetric:
            raise UserError(
                "quant.negative_scales=true helps a symmetric grid only. Turn it off, or quant.symmetric on."
            )
        if self.desc_act and self.effort == "round":
            raise UserError(
                "quant.desc_act=true needs the solver. Turn it off, or raise quant.effort."
            )

    @property
    def uses_desc_act(self) -> bool:
        return self.desc_act

    def encodings(self, store: Store, ctx: Context) -> Sets:
        model = model_of(store)
        usual = Encoding(
            Grid("int", self.bits, self.symmetric),
            precision=self.scale_precision,
            negative=bool(self.negative_scales),
            least_zero=int(self.symmetric or self.zero_range == "v1"),
        )
        sets = _in_groups(
            self,
            lambda group: _with_rules(model, usual, group, self.rules, self.head, self.embedding),
            store,
            ctx,
        )
        if self.negative_scales is None and self.effort == "best" and self.bits < 4:
            # They gain the most on a coarse grid, and the kernel that they break has none under 4 bits.
            return {
                key: replace(each, negative=each.grid.symmetric and each.grid.bits < 4)
                for key, each in sets.items()
            }
        return sets
