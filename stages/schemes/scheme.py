"""What all schemes share: which layers they take, and the choice between rounding and solving."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError, listed, refuse
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.ranks import Rank
from pipeline.store import Store
from stages.formats.parallel import Sharding
from stages.formats.trtllm.layouts import TILE
from stages.models.model import Model, model_of
from stages.models.serving import input_sets, quantized_among
from stages.models.spec import HEAD, PROJECTIONS, Module
from stages.models.statistics import Statistics, statistics
from stages.numerics.gptq import Method, Solver
from stages.numerics.grids import FP8, Encoding
from stages.numerics.lazy_rounding import rounded
from stages.numerics.quantized import Quantized
from stages.numerics.rounding import Rounding, storable
from stages.schemes.solving import solved

Sets = Mapping[tuple[Module, ...], Encoding]  # by fused set
Effort = Literal["round", "plain", "fast", "full"]


@dataclass(frozen=True)
class Scheme:
    """Leaves the weights as they are."""

    def apply(self, store: Store, ctx: Context, ranks: Sharding | None) -> None:
        """`ranks` asks for scales per rank's share, where a layer is split along its inputs."""


@dataclass(frozen=True)
class Quantizing(Scheme):
    exclude: tuple[str, ...] = ()

    def encodings(self, model: Model) -> Sets:
        raise NotImplementedError

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Quantized]:
        raise NotImplementedError

    def apply(self, store: Store, ctx: Context, ranks: Sharding | None) -> None:
        model, every = model_of(store), self.encodings(model_of(store))
        if any(isinstance(entry, Quantized) for entry in store.values()):
            raise UserError(
                f"{model.folder} is already quantized, and would be rounded twice. "
                "Start from the float model, or change only its format with recipe=convert."
            )
        excluded = {members for pattern in self.exclude for members in matching(model, pattern, "quant.exclude")}
        sets = {members: each for members, each in every.items() if members not in excluded}
        if not sets:
            raise UserError("quant.exclude leaves nothing to quantize. Narrow it, or use quant=none.")
        _check_groups(model, sets)
        if ranks:
            sets = {members: _per_rank(encoding, model, members[0], ranks) for members, encoding in sets.items()}
        before = Store(store, store.facts)
        store.update(self.quantize(before, ctx, sets))
        if any(encoding.inputs == "static" for encoding in sets.values()):
            _add_input_scales(store, before, ctx)


@dataclass(frozen=True)
class Solvable(Quantizing):
    """A scheme on whose grid the solver works."""

    effort: Effort = "round"
    damping: Positive = 0.01
    without: tuple[Literal["search", "drift", "residual", "emphasis", "guard", "bfloat16"], ...] = ()

    @property
    def shuffles_groups(self) -> bool:
        return False

    def quantize(self, store: Store, ctx: Context, sets: Sets) -> dict[str, Quantized]:
        if self.effort == "round":
            return {
                member.weight: weight
                for members, encoding in sets.items()
                for member, weight in zip(
                    members, rounded([store[m.weight] for m in members], Rounding(encoding)), strict=True
                )
            }
        tuned = {
            "plain": (),
            "fast": ("search", "guard", "emphasis"),
            "full": ("search", "guard", "emphasis", "drift", "residual"),
        }
        parts = {"bfloat16", *tuned[self.effort]} - set(self.without)
        method = Method("drift" in parts, "residual" in parts, "emphasis" in parts, "bfloat16" in parts)
        solvers = {
            member: Solver(Rounding(encoding, "search" in parts), self.damping, self.shuffles_groups, "guard" in parts)
            for members, encoding in sets.items()
            for member in members
        }
        return solved(store, ctx, solvers, method)

    def apply(self, store: Store, ctx: Context, ranks: Sharding | None) -> None:
        super().apply(store, ctx, ranks)
        store.facts["solved"] = self.effort != "round"


def matching(model: Model, pattern: str, key: str) -> list[tuple[Module, ...]]:
    """The fused sets that a glob names, by the store's names or by the family's own."""
    stored = {module: place.name for place in model.architecture.places(model.spec) for module in place.modules}
    matched = {
        module
        for module in model.spec.modules
        if module.role in (*PROJECTIONS, "router", "head")
        and any(
            fnmatchcase(name, pattern)
            for name in (module.name, module.weight, stored[module], model.family_names[module])
        )
    }
    if not matched:
        example = model.family_names[model.spec.all_fused_sets[-1][0]]
        raise UserError(f"{key}: {pattern!r} matches no linear layer. Patterns cover whole names, such as {example}.")
    sets = [members for members in (*model.spec.all_fused_sets, (HEAD,)) if matched.intersection(members)]
    for members in sets:
        if left := [member.name for member in members if member not in matched]:
            raise UserError(
                f"{key}: {pattern!r} leaves out {listed(left, 'and')}, which engines fuse with a layer it matches."
            )
    return sets


def _check_groups(model: Model, sets: Sets) -> None:
    widths = {model.spec.shape(members[0].role)[1]: members[0] for members in sets}
    fitting = [group for group in (256, 128, 64, 32, 16, 8) if not any(width % group for width in widths)]
    problems: dict[int, str] = {}
    for members, encoding in sets.items():
        width = model.spec.shape(members[0].role)[1]
        if encoding.block[0] == 1 and encoding.group and width % encoding.group:
            nearest = min(fitting, key=lambda group: abs(group - encoding.group), default="null")
            remedy = f"quant.group_size={nearest} fits" if encoding.grid.kind == "int" else "Use another quant"
            problems.setdefault(
                encoding.group,
                f"Groups of {encoding.group} do not divide the {width} inputs of {members[0].name}. {remedy}.",
            )
    refuse(problems.values())


def _per_rank(encoding: Encoding, model: Model, module: Module, ranks: Sharding) -> Encoding:
    share = ranks.share(model.spec, module.role, Rank(0, ranks.layout), 1 if encoding.inputs else TILE)
    if encoding.block != (1, 0) or not share.axis or share.length == share.total:
        return encoding
    return replace(encoding, block=(1, share.length), per_rank=True)


def _add_input_scales(store: Store, before: Store, ctx: Context) -> None:
    observed = statistics(before, ctx)

    def scale_of(modules: list[Module], encoding: Encoding) -> Entry:
        def compute(found: Statistics) -> torch.Tensor:
            scale = (
                torch.stack([found.absmax("input", module).max() for module in modules]).amax(0, True)
                / encoding.grid.high
            )
            return (
                storable(scale / FP8.high, "float32")
                if encoding.precision == "e4m3"
                else storable(scale, encoding.precision)
            )

        return Entry([1], torch.float32, compute, observed)

    for modules in input_sets(model_of(store).spec):
        if weights := quantized_among(store, modules):
            scale = scale_of(modules, next(iter(weights.values())).encoding)
            store |= {name: Quantized(w.encoding, w.parts | {"input_scale": scale}) for name, w in weights.items()}
