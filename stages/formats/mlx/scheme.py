"""MLX's encodings: as a scheme, and as what a budget chooses from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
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
    """Other affine settings for the layers that a glob matches. Later rules win.

    The glob may use mlx-lm's names or the source's.
    """

    match: str
    bits: Bits | None = None
    group_size: Group | None = None


@dataclass(frozen=True)
class Mlx(Targeted):
    """The `quant` options for MLX.

    In the affine mode, a weight is scale * code + offset, with an unsigned code of `bits` bits, and
    a scale and an offset for each `group_size` weights of a row.
    """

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
        """The encoding of each quantized tensor, with smaller groups where it needs them."""
        wanted = self._wanted(store)
        fitted = {}
        for tensor, encoding in wanted.items():
            if fit := _fitting(encoding, tensor.shape[-1]):
                fitted[tensor] = fit
        fallen, share = fallen_back(wanted, fitted)
        if fallen:
            example = fallen[0]
            outcome = fitted.get(example, "left float")
            ctx.warn(
                f"{share:.1%} of the weights have rows that do not fill whole groups. So "
                f"{module_of(example)}, with {example.shape[-1]} inputs, is {outcome}."
            )
        return fitted

    def _wanted(self, store: Store) -> dict[TargetTensor, Encoding]:
        """The encodings that the options and the rules ask for, whether they fit or not."""
        usual = affine(self.bits, self.group_size)
        published = published_experts(store)  # those that came quantized stay as they are
        tensors = [tensor for tensor in self.matrices(store) if tensor.first not in published]
        wanted = dict.fromkeys(tensors, FP4_MODES.get(self.mode, usual))
        for rule in self.rules:
            for tensor in self.named(store, rule.match, "quant.rules"):
                if tensor not in wanted:
                    raise UserError(
                        f"quant.rules: {rule.match!r} matches experts that are quantized already."
                    )
                # What a rule leaves out stays as it was, or as usual if the tensor was in FP4.
                before = wanted[tensor] if wanted[tensor].grid.is_uniform else usual
                bits = rule.bits or before.grid.bits
                group = rule.group_size or before.group
                wanted[tensor] = affine(bits, group)
        return wanted


def _fitting(encoding: Encoding, inputs: int) -> Encoding | None:
    """The encoding if its groups fill a row, or else the affine one with the largest that do."""
    if inputs % encoding.group == 0:
        return encoding
    for group in GROUPS:
        if group < encoding.group and inputs % group == 0:
            return affine(encoding.grid.bits, group)
    return None


def _units(store: Store) -> list[Unit]:
    """The sets of tensors for which a budget makes one choice, each with its rule's pattern."""
    by_pattern: dict[str, list[TargetTensor]] = defaultdict(list)
    for tensor in matrices_of(model_of(store), is_tied(store)):
        if tensor.is_part:  # the parts of one weight go together
            pattern = tensor.first.name
        elif tensor.is_stacked:  # and so do a layer's experts
            parent = module_of(tensor).rpartition(".")[0]
            pattern = f"{parent}.*"
        else:
            pattern = module_of(tensor)
        by_pattern[pattern].append(tensor)
    return [Unit.of(pattern, tensors) for pattern, tensors in by_pattern.items()]


def _bytes(encoding: Encoding, shape: tuple[int, ...], float_bytes: int) -> int:
    """The size of a weight: its codes, and a scale and an offset for each group."""
    code_bytes = shape[1] * encoding.grid.bits // 8
    groups = shape[1] // encoding.group
    return shape[0] * (code_bytes + groups * 2 * float_bytes)


def _keys(choice: Choice) -> dict[str, Any]:
    """A budget's choice as the scheme's options: the commonest encoding, and rules for the rest."""

    def settings(encoding: Encoding) -> dict[str, Any]:
        return {"bits": encoding.grid.bits, "group_size": encoding.group}

    chosen = {unit: encoding for unit, encoding in choice.items() if encoding}
    usual, _ = Counter(chosen.values()).most_common(1)[0]
    rules = []
    for unit, encoding in chosen.items():
        if encoding != usual:
            rules.append({"match": unit.pattern, **settings(encoding)})
    return {**settings(usual), "rules": rules}


MENU = Menu(
    plain=Mlx(effort="round", bits=8, group_size=32),
    units=_units,
    encodings=[affine(bits, group) for bits, group in product(BITS, GROUPS)],
    bytes_of=_bytes,
    keys=_keys,
    may_keep_tables_float=False,
)
