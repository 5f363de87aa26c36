"""MLX's encodings: as a scheme, and as what a budget chooses from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.mlx.layout import matrices_of, module_of
from stages.formats.mlx.tensors import BITS, FP4_MODES, GROUPS, affine
from stages.models.model import is_tied, model_of, published_experts
from stages.numerics.grids import Encoding
from stages.schemes.menu import Choice, Menu, Unit
from stages.schemes.targeted import Targeted, fallen_back
from stages.targets.layout import TargetTensor

Bits = Literal[2, 3, 4, 5, 6, 8]
Group = Literal[32, 64, 128]


@dataclass(frozen=True)
class MlxRule:
    """Other affine settings for the layers that a glob matches, by mlx-lm's names or the source's. Later rules win."""

    match: str
    bits: Bits | None = None
    group_size: Group | None = None


@dataclass(frozen=True)
class Mlx(Targeted):
    mode: Literal["affine", "mxfp4", "nvfp4"] = "affine"
    bits: Bits = 4
    group_size: Group = 64
    rules: tuple[MlxRule, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "affine" and (self.bits, self.group_size) != (Mlx.bits, Mlx.group_size):
            raise UserError(
                f"quant.mode={self.mode} has its own bits and group_size. Leave them out."
            )

    def matrices(self, store: Store) -> tuple[TargetTensor, ...]:
        return matrices_of(model_of(store), is_tied(store))

    def by_tensor(self, store: Store, ctx: Context) -> Mapping[TargetTensor, Encoding]:
        usual, published = affine(self.bits, self.group_size), published_experts(store)
        wanted = {
            each: FP4_MODES.get(self.mode, usual)
            for each in self.matrices(store)
            if each.first not in published
        }
        for rule in self.rules:
            for tensor in self.named(store, rule.match, "quant.rules"):
                if tensor not in wanted:
                    raise UserError(
                        f"quant.rules: {rule.match!r} matches experts that are quantized already."
                    )
                before = wanted[tensor] if wanted[tensor].grid.is_uniform else usual
                wanted[tensor] = affine(
                    rule.bits or before.grid.bits, rule.group_size or before.group
                )
        found = {
            tensor: fit
            for tensor, each in wanted.items()
            if (fit := _fitting(each, tensor.shape[-1]))
        }
        fallen, share = fallen_back(wanted, found)
        if fallen:
            ctx.warn(
                f"{share:.1%} of the weights have rows that do not fill whole groups. So "
                f"{module_of(fallen[0])}, with {fallen[0].shape[-1]} inputs, is {found.get(fallen[0], 'left float')}."
            )
        return found


def _fitting(encoding: Encoding, inputs: int) -> Encoding | None:
    smaller = [affine(encoding.grid.bits, group) for group in GROUPS if group < encoding.group]
    return next((each for each in (encoding, *smaller) if not inputs % each.group), None)


def _units(store: Store) -> list[Unit]:
    found: dict[str, list[TargetTensor]] = defaultdict(list)
    for tensor in matrices_of(model_of(store), is_tied(store)):
        name = (
            f"{module_of(tensor).rpartition('.')[0]}.*" if tensor.is_stacked else module_of(tensor)
        )
        found[tensor.first.name if tensor.is_part else name].append(tensor)
    return [Unit.of(pattern, tensors) for pattern, tensors in found.items()]


def _bytes(encoding: Encoding, shape: tuple[int, ...], float_bytes: int) -> int:
    return shape[0] * (
        shape[1] * encoding.grid.bits // 8 + shape[1] // encoding.group * 2 * float_bytes
    )


def _keys(choice: Choice) -> dict[str, Any]:
    def settings(encoding: Encoding) -> dict[str, Any]:
        return {"bits": encoding.grid.bits, "group_size": encoding.group}

    chosen = {unit: encoding for unit, encoding in choice.items() if encoding}
    usual = Counter(chosen.values()).most_common(1)[0][0]
    rules = [
        {"match": unit.pattern, **settings(each)} for unit, each in chosen.items() if each != usual
    ]
    return {**settings(usual), "rules": rules}


MENU = Menu(
    Mlx(effort="round", bits=8, group_size=32),
    _units,
    [affine(bits, group) for bits in BITS for group in GROUPS],
    _bytes,
    _keys,
    may_keep_tables_float=False,
)
