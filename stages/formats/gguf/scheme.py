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

# The types that need statistics of a tensor's inputs, as they do in llama-quantize. Where a mix
# gives one to a tensor that has no such statistics, that gets Q4_K.
_NEED_DATA = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


@dataclass(frozen=True)
class GgufRule:
    """Another block type for the tensors that a glob matches. Later rules win.

    The glob may use GGUF's names or the source's.
    """

    match: str
    type: TypeName


@dataclass(frozen=True)
class Gguf(Targeted):
    """The `quant` options for GGUF.

    `type` is a mix: one of llama-quantize's presets, which gives each tensor a block type. `like`
    names a GGUF file or a list whose types override it, and `rules` override both. `imatrix` names
    an importance matrix, which guides the rounding in the solver's place.
    """

    type: Mix = "Q4_K_M"
    rules: tuple[GgufRule, ...] = ()
    imatrix: Location = None
    like: Location = None

    def __post_init__(self) -> None:
        super().__post_init__()
        tunes_solver = self.damping != Gguf.damping or self.without
        asks_for_solver = self.effort in ("plain", "best") or tunes_solver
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
        """The type of each tensor that is quantized, or its fallback where rows need one."""
        like = self._like(store, ctx)
        wanted = self._wanted(store, like)
        mix = like.mix if like.is_whole else self.type
        record(store, mix=mix, imatrix=bool(self.imatrix), like=bool(self.like))
        fitted = {}
        for tensor, kind in wanted.items():
            if fit := fitting(kind, tensor.shape[-1]):
                fitted[tensor] = fit
        fallen, share = fallen_back(wanted, fitted)
        if fallen:
            ctx.warn(
                f"{share:.1%} of the weights get a larger type than the mix has for them, "
                f"since their rows are no multiple of {SUPER_BLOCK} long. "
                "llama-quantize does the same."
            )
        if self.like:
            check_outcome(self.like, fitted, ctx.warn)
        return fitted

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> Mapping[str, Entry]:
        # `by_tensor` gives the warnings about this file. A trial context keeps them from repeating.
        floats = self._like(store, ctx.on_trial()).floats(store)
        return {**floats, **super().quantize(store, ctx, sets)}

    def column_costs(self, store: Store, ctx: Context) -> Mapping[WeightInfo, Entry]:
        if not self.imatrix:
            return {}
        return imatrix_costs(_input(self.imatrix, "imatrix", ctx), store, ctx.warn)

    def _wanted(self, store: Store, like: Like) -> dict[TargetTensor, BlockType]:
        """The types that are asked for, whether they fit or not.

        A rule holds over `quant.like`, and that over the mix.
        """
        ruled = self._ruled(store)
        published = published_experts(store)
        has_data = self.moves_weights or bool(self.imatrix)
        wanted = {}
        for tensor, in_mix in types_in_mix(self.type, store, has_data).items():
            if tensor.first in published:  # experts that came quantized stay as they are
                continue
            if in_mix.name in _NEED_DATA and not self._is_reached(tensor, store):
                in_mix = BLOCK_TYPES["Q4_K"]
            kind = ruled.get(tensor) or like.block_type(tensor, otherwise=in_mix)
            if kind:
                wanted[tensor] = kind
        return wanted

    def _is_reached(self, tensor: TargetTensor, store: Store) -> bool:
        """Whether calibration text gives statistics of a tensor's inputs.

        A weight that is cut into several tensors is rounded as one, so text must reach them all.
        """
        layers = model_of(store).table.sizes.layers
        if not tensor.is_part:
            return is_measured(tensor, layers)
        parts = [part for part in self.matrices(store) if part.first is tensor.first]
        return all(is_measured(part, layers) for part in parts)

    def _ruled(self, store: Store) -> dict[TargetTensor, BlockType]:
        """The types that the rules give. Unlike a mix's, they must fit as they are."""
        ruled: dict[TargetTensor, BlockType] = {}
        for rule in self.rules:
            for tensor in self.named(store, rule.match, "quant.rules"):
                ruled[tensor] = BLOCK_TYPES[rule.type]
        for tensor, kind in ruled.items():
            inputs = tensor.shape[-1]
            fit = fitting(kind, inputs)
            if fit != kind:
                raise UserError(
                    f"quant.rules: {kind} needs a multiple of {kind.length} inputs, "
                    f"and {tensor.first.name} has {inputs}. Use {fit or 'quant.exclude'}."
                )
        return ruled

    def _like(self, store: Store, ctx: Context) -> Like:
        """Declares the files of `quant.like` as inputs, and gives the types that they ask for."""
        if not self.like:
            return Like({})
        path = _input(self.like, "like", ctx)
        for part in files_of(path):
            _input(str(part), "like", ctx)
        return read_like(path, self.matrices(store), model_of(store).table.sizes.layers, ctx.warn)


def _input(name: str, key: str, ctx: Context) -> Path:
    """Declares the file that an option names as an input, outside the cache's keys.

    The file decides what is asked of the solver, and not what the solver answers.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        raise UserError(f"quant.{key}={path} is a folder. Name a file in it.")
    return ctx.aside().input(path)


def _units(store: Store) -> list[Unit]:
    """The sets of tensors for which a budget makes one choice, each with its rule's pattern."""
    by_pattern: dict[str, list[TargetTensor]] = defaultdict(list)
    for tensor in matrices_of(store):
        if tensor.is_part:  # the parts of one weight go together
            pattern = tensor.first.name
        elif tensor.is_stacked:  # and so do a layer's experts
            pattern = f"blk.{tensor.layer}.*_exps"
        else:
            pattern = tensor.name.removesuffix(".weight")
        by_pattern[pattern].append(tensor)
    return [Unit.of(pattern, tensors) for pattern, tensors in by_pattern.items()]


def _keys(choice: Choice) -> dict[str, Any]:
    """A budget's choice as the scheme's options. Each tensor has a rule, so the mix is a label."""
    counts = Counter[str]()
    for unit, kind in choice.items():
        counts[str(kind)] += weight_count(unit.sets)
    commonest, _ = counts.most_common(1)[0]
    label = next(mix for mix in get_args(Mix) if mix.startswith(commonest))
    rules = [{"match": unit.pattern, "type": str(kind)} for unit, kind in choice.items()]
    return {"type": label, "rules": rules}


MENU = Menu(
    plain=Gguf(effort="round", type="Q8_0"),
    units=_units,
    encodings=list(BLOCK_TYPES.values()),
    bytes_of=lambda kind, shape, _: shape[0] * row_bytes(kind, shape[1]),
    keys=_keys,
    may_keep_tables_float=False,
)
