"""llama.cpp's block types: in its mixes, and as what a budget chooses from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.gguf.blocks import row_bytes
from stages.formats.gguf.layout import matrices_of
from stages.formats.gguf.mixes import Mix, fitting, types_in_mix
from stages.models.model import is_tied, model_of, published_experts
from stages.models.provenance import record
from stages.numerics.block_types import BLOCK_TYPES, SUPER_BLOCK, BlockType, TypeName
from stages.schemes.menu import Choice, Menu, Unit
from stages.schemes.selection import weight_count
from stages.schemes.targeted import Targeted, fallen_back
from stages.targets.layout import TargetTensor


@dataclass(frozen=True)
class GgufRule:
    """Another block type for the tensors that a glob matches, by GGUF's names or the source's. Later rules win."""

    match: str
    type: TypeName


@dataclass(frozen=True)
class Gguf(Targeted):
    type: Mix = "Q4_K_M"
    rules: tuple[GgufRule, ...] = ()

    def matrices(self, store: Store) -> tuple[TargetTensor, ...]:
        return matrices_of(model_of(store), is_tied(store))

    def by_tensor(self, store: Store, ctx: Context) -> Mapping[TargetTensor, BlockType]:
        record(store, mix=self.type)
        ruled = {
            tensor: BLOCK_TYPES[rule.type]
            for rule in self.rules
            for tensor in self.named(store, rule.match, "quant.rules")
        }
        for tensor, kind in ruled.items():
            if (other := fitting(kind, tensor.shape[-1])) != kind:
                raise UserError(
                    f"quant.rules: {kind} needs a multiple of {kind.length} inputs, and {tensor.first.name} has "
                    f"{tensor.shape[-1]}. Use {other or 'quant.exclude'}."
                )
        wanted = types_in_mix(self.type, self.matrices(store), model_of(store), self.moves_weights) | ruled
        published = published_experts(store)
        wanted = {tensor: kind for tensor, kind in wanted.items() if tensor.first not in published}
        found = {tensor: fit for tensor, kind in wanted.items() if (fit := fitting(kind, tensor.shape[-1]))}
        fallen, share = fallen_back(wanted, found)
        if fallen:
            ctx.warn(
                f"{share:.1%} of the weights get a larger type, such as {found.get(fallen[-1], 'floats')} for "
                f"{wanted[fallen[-1]]}, since their rows are no multiple of {SUPER_BLOCK} long. "
                "llama-quantize does the same."
            )
        return found


def _units(store: Store) -> list[Unit]:
    found: dict[str, list[TargetTensor]] = defaultdict(list)
    for tensor in matrices_of(model_of(store), is_tied(store)):
        name = f"blk.{tensor.layer}.*_exps" if tensor.is_stacked else tensor.name.removesuffix(".weight")
        found[tensor.first.name if tensor.is_part else name].append(tensor)
    return [Unit.of(pattern, tensors) for pattern, tensors in found.items()]


def _keys(choice: Choice) -> dict[str, Any]:
    """The mix only labels the file, as every tensor has a rule."""
    counts = Counter[str]()
    for unit, kind in choice.items():
        counts[str(kind)] += weight_count(unit.sets)
    label = next(mix for mix in get_args(Mix) if mix.startswith(counts.most_common(1)[0][0]))
    return {"type": label, "rules": [{"match": unit.pattern, "type": str(kind)} for unit, kind in choice.items()]}


MENU = Menu(
    Gguf(effort="round", type="Q8_0"),
    _units,
    list(BLOCK_TYPES.values()),
    lambda kind, shape, _: shape[0] * row_bytes(kind, shape[1]),
    _keys,
    may_keep_tables_float=False,
)
