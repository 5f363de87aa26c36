"""llama.cpp's block types: in its mixes, and as what a budget chooses from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.options import Location
from pipeline.store import Store
from stages.formats.gguf.blocks import row_bytes
from stages.formats.gguf.imatrix import imatrix_costs, is_measured
from stages.formats.gguf.layout import matrices_of
from stages.formats.gguf.like import Like, check_outcome, files_of, read_like
from stages.formats.gguf.mixes import Mix, fitting, types_in_mix
from stages.models.model import model_of, published_experts
from stages.models.provenance import record
from stages.models.table import WeightInfo
from stages.numerics.block_types import BLOCK_TYPES, SUPER_BLOCK, BlockType, TypeName
from stages.schemes.menu import Choice, Menu, Unit
from stages.schemes.selection import Sets, weight_count
from stages.schemes.targeted import Targeted, fallen_back
from stages.targets.layout import TargetTensor

_NEED_DATA = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")  # as llama-quantize says too


@dataclass(frozen=True)
class GgufRule:
    """Another block type for the tensors that a glob matches, by GGUF's names or the source's. Later rules win."""

    match: str
    type: TypeName


@dataclass(frozen=True)
class Gguf(Targeted):
    type: Mix = "Q4_K_M"
    rules: tuple[GgufRule, ...] = ()
    imatrix: Location = None
    like: Location = None

    def __post_init__(self) -> None:
        super().__post_init__()
        asks_for_solver = (
            self.effort in ("plain", "best") or self.damping != Gguf.damping or self.without
        )
        if self.imatrix and (asks_for_solver or self.rotation != "none"):
            raise UserError(
                "quant.imatrix rounds the model as it is, in place of the solver. "
                "Leave it out, or else quant.effort, quant.damping, quant.without and quant.rotate."
            )

    @property
    def moves_weights(self) -> bool:
        return super().moves_weights and not self.imatrix

    def matrices(self, store: Store) -> tuple[TargetTensor, ...]:
        return matrices_of(store)

    def by_tensor(self, store: Store, ctx: Context) -> Mapping[TargetTensor, BlockType]:
        like, ruled, published = (
            self._like(store, ctx),
            self._ruled(store),
            published_experts(store),
        )
        record(
            store,
            mix=like.mix if like.is_whole else self.type,
            imatrix=bool(self.imatrix),
            like=bool(self.like),
        )
        has_data = self.moves_weights or bool(self.imatrix)
        wanted = {}
        for tensor, in_mix in types_in_mix(self.type, store, has_data).items():
            if in_mix.name in _NEED_DATA and not self._is_reached(tensor, store):
                in_mix = BLOCK_TYPES["Q4_K"]
            if tensor.first not in published and (
                kind := ruled.get(tensor) or like.block_type(tensor, in_mix)
            ):
                wanted[tensor] = kind
        found = {
            tensor: fit
            for tensor, kind in wanted.items()
            if (fit := fitting(kind, tensor.shape[-1]))
        }
        fallen, share = fallen_back(wanted, found)
        if fallen:
            ctx.warn(
                f"{share:.1%} of the weights get a larger type than the mix has for them, since their rows are no "
                f"multiple of {SUPER_BLOCK} long. llama-quantize does the same."
            )
        if self.like:
            check_outcome(self.like, found, ctx.warn)
        return found

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        return {
            **self._like(store, ctx.on_trial()).floats(store),
            **super().quantize(store, ctx, sets),
        }

    def column_costs(self, store: Store, ctx: Context) -> Mapping[WeightInfo, Entry]:
        return (
            imatrix_costs(_input(self.imatrix, "imatrix", ctx), store, ctx.warn)
            if self.imatrix
            else {}
        )

    def _is_reached(self, tensor: TargetTensor, store: Store) -> bool:
        """Whether text tells how it is best rounded. A weight that is cut into several tensors is rounded as one."""
        layers = model_of(store).table.sizes.layers
        parts = (
            [each for each in self.matrices(store) if each.first is tensor.first]
            if tensor.is_part
            else [tensor]
        )
        return all(is_measured(part, layers) for part in parts)

    def _ruled(self, store: Store) -> dict[TargetTensor, BlockType]:
        ruled: dict[TargetTensor, BlockType] = {}
        for rule in self.rules:
            ruled |= dict.fromkeys(
                self.named(store, rule.match, "quant.rules"), BLOCK_TYPES[rule.type]
            )
        for tensor, kind in ruled.items():
            if (other := fitting(kind, tensor.shape[-1])) != kind:
                raise UserError(
                    f"quant.rules: {kind} needs a multiple of {kind.length} inputs, and {tensor.first.name} has "
                    f"{tensor.shape[-1]}. Use {other or 'quant.exclude'}."
                )
        return ruled

    def _like(self, store: Store, ctx: Context) -> Like:
        if not self.like:
            return Like({})
        path = _input(self.like, "like", ctx)
        for part in files_of(path):
            _input(str(part), "like", ctx)
        return read_like(path, self.matrices(store), model_of(store).table.sizes.layers, ctx.warn)


def _input(name: str, key: str, ctx: Context) -> Path:
    """It decides what is asked of the solver, and not what the solver answers, so it stays out of the cache's keys."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise UserError(f"quant.{key}={path} is a folder. Name a file in it.")
    return ctx.aside().input(path)


def _units(store: Store) -> list[Unit]:
    found: dict[str, list[TargetTensor]] = defaultdict(list)
    for tensor in matrices_of(store):
        name = (
            f"blk.{tensor.layer}.*_exps"
            if tensor.is_stacked
            else tensor.name.removesuffix(".weight")
        )
        found[tensor.first.name if tensor.is_part else name].append(tensor)
    return [Unit.of(pattern, tensors) for pattern, tensors in found.items()]


def _keys(choice: Choice) -> dict[str, Any]:
    """The mix only labels the file, as every tensor has a rule."""
    counts = Counter[str]()
    for unit, kind in choice.items():
        counts[str(kind)] += weight_count(unit.sets)
    label = next(mix for mix in get_args(Mix) if mix.startswith(counts.most_common(1)[0][0]))
    return {
        "type": label,
        "rules": [{"match": unit.pattern, "type": str(kind)} for unit, kind in choice.items()],
    }


MENU = Menu(
    Gguf(effort="round", type="Q8_0"),
    _units,
    list(BLOCK_TYPES.values()),
    lambda kind, shape, _: shape[0] * row_bytes(kind, shape[1]),
    _keys,
    may_keep_tables_float=False,
)
