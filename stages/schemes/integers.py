"""Integer weights with float activations: plain rounding, and GPTQ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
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


def _changed_by(rule: Rule, encoding: Encoding) -> Encoding:
    """The encoding with the settings that the rule gives."""
    block = encoding.block if rule.group_size is None else _block(rule.group_size)
    symmetric = encoding.grid.symmetric if rule.symmetric is None else rule.symmetric
    grid = Grid("int", rule.bits or encoding.grid.bits, symmetric)
    return replace(encoding, grid=grid, block=block, negative=encoding.negative and symmetric)


def _with_rules(
    model: Model,
    usual: Encoding,
    group: int | None,
    rules: Sequence[Rule],
    head: bool = False,
    embedding: int | None = None,
) -> Sets:
    """Gives each set the usual encoding in groups of that size, and then applies the rules.

    `head` says whether the head is quantized too, and `embedding` gives the embedding's bits.
    """
    table = model.table
    usual = replace(usual, block=_block(group))
    sets = dict.fromkeys(table.fused_sets, usual)
    if head:
        if table.head is None:
            raise UserError(f"{model.folder} has no head to quantize. Use quant.head=false.")
        sets[(table.head,)] = usual
    if embedding:
        sets[(table.embedding,)] = replace(usual, grid=replace(usual.grid, bits=embedding))
    for rule in rules:
        named = matching(table, rule.match, "quant.rules")
        matched = [members for members in named if members in sets]
        if not matched:
            raise UserError(
                f"quant.rules: {rule.match!r} matches only layers that stay float or draft "
                "tokens. Remove the rule."
            )
        for members in matched:
            sets[members] = _changed_by(rule, sets[members])
    return sets


def _in_groups(
    scheme: WeightOnly | Gptq, sets_with: Callable[[int | None], Sets], store: Store, ctx: Context
) -> Sets:
    """Gives what `sets_with` does for the scheme's group size.

    `auto` is the largest group that leaves the fewest weights float, and that the stages after this
    one take. A weight stays float if the group size does not divide its inputs.
    """
    if scheme.group_size != "auto":
        return sets_with(scheme.group_size)
    options = {group: sets_with(group) for group in USUAL_GROUPS}
    excluded = scheme.left_out(store).values()

    def weights_left_float(group: int) -> int:
        uneven = set(uneven_sets(options[group]))
        return weight_count(uneven.difference(*excluded))

    best_first = sorted(options, key=weights_left_float)
    # There is no work to decide it, so the first size that no later stage refuses is final. After
    # a refusal the job is planned again, and this gives the next size.
    group = ctx.decided(None, *best_first)
    record(store, group_size=group)
    return options[group]


def _negative_if_coarse(encoding: Encoding) -> Encoding:
    """The encoding with negative scales if its grid is symmetric and has under 4 bits."""
    return replace(encoding, negative=encoding.grid.symmetric and encoding.grid.bits < 4)


def _block(group_size: int | None) -> tuple[int, int]:
    """The rows and the columns that share a scale. 0 columns is all of them."""
    if group_size is None or group_size == -1:
        return 1, 0
    if group_size <= 0:
        raise UserError(
            "quant.group_size must be auto, above zero, or null or -1 for one scale per channel, "
            f"not {group_size}."
        )
    return 1, group_size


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
        grid = Grid("int", self.bits)
        usual = Encoding(grid, precision=dtype_name(model.dtype))  # type: ignore[arg-type]
        sets_with = partial(_with_rules, model, usual, rules=self.rules)
        return _in_groups(self, sets_with, store, ctx)

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Quantized]:
        weights = {}
        for members, encoding in sets.items():
            for info in members:
                weights[info.weight] = rounded_like_tensorrt(store[info.weight], encoding)
        return weights


@dataclass(frozen=True)
class Gptq(Rotating):
    """Integers of 2 to 8 bits, which the solver chooses unless the effort is `round`.

    With `negative_scales`, a group's scale takes the sign that puts its extreme weight on the
    longer side of a symmetric grid, such as -8 of -8 to 7. "portable" scales are exact in both
    float16 and bfloat16. `zero_range="v1"` avoids a zero point of 0, which GPTQ v1 cannot store.
    """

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
                "quant.negative_scales=true helps a symmetric grid only. "
                "Turn it off, or quant.symmetric on."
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
        sets_with = partial(
            _with_rules, model, usual, rules=self.rules, head=self.head, embedding=self.embedding
        )
        sets = _in_groups(self, sets_with, store, ctx)
        if self.negative_scales is None and self.effort == "best" and self.bits < 4:
            # Negative scales gain the most on a coarse grid. The kernel that they break, vLLM's
            # Marlin with INT8 inputs, has no grid under 4 bits.
            return {members: _negative_if_coarse(encoding) for members, encoding in sets.items()}
        return sets
