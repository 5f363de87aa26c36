"""The fit stage."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

from pipeline import Context, Stage, Store, UserError
from pipeline.errors import listed, refuse
from pipeline.options import Builder, Positive
from pipeline.recipe_file import RECIPE, recipe_text
from pipeline.work import Work
from stages.budgets.menus import MENUS, Choice
from stages.budgets.search import Search
from stages.engines import EngineName
from stages.formats.format import Format
from stages.models.model import encodings_of, is_tied, refuse_quantized, whole_model_of
from stages.models.sharding import Parallel
from stages.quantize import Quantize
from stages.schemes.gguf import Gguf
from stages.schemes.integers import Gptq
from stages.schemes.kv_cache import KvCache
from stages.schemes.scheme import Effort, Rotating, Scheme
from stages.transforms.rotation import ChangedByRotation, Rotation, possible_rotations, rotate

ROTATION_GAIN = 0.8  # the share of the KL that a rotated stream leaves at best


@dataclass(frozen=True)
class Budget:
    """For the weight files: gigabytes of 10^9 bytes, or bits for each of the source's weights."""

    gb: Positive | None = None
    bits: Positive | None = None

    def __post_init__(self) -> None:
        if (self.gb is None) == (self.bits is None):
            raise UserError("Give the size as budget.gb or as budget.bits, and only as one of them.")

    def limit(self, parameters: int) -> int:
        return round(self.gb * 1e9) if self.gb else int((self.bits or 0) * parameters / 8)


@dataclass(frozen=True)
class Fitted(Rotating):
    """The keys of `quant` that a budget leaves to the user."""

    effort: Effort = "best"

    def apply(self, *_: Any) -> None:
        raise UserError("quant=fit needs a budget. Use recipe=fit.")


@dataclass(frozen=True)
class Fit(Stage):
    """Quantizes as accurately as a size allows, and saves its choice as a recipe of plain rules."""

    weights: Fitted
    budget: Budget
    format: Format
    kv: KvCache = KvCache()
    parallel: Parallel = Parallel()
    engine: EngineName | None = None

    def __post_init__(self) -> None:
        if self.format.name not in MENUS:
            raise UserError(f"A budget mixes encodings, which needs {listed(f'export={name}' for name in MENUS)}.")

    def run(self, store: Store, ctx: Context) -> None:
        refuse_quantized(store, "would be rounded twice")
        model, search = whole_model_of(store), self._search(store, ctx, self.weights.rotation)
        limit = self.budget.limit(parameters := self.format.parameters(model))
        if search.smallest > limit:
            least, bits = (
                math.ceil(search.smallest / 1e5) / 1e4,
                math.ceil(800 * search.smallest / parameters) / 100,
            )
            other = "" if self.engine or self.format.name == "gguf" else " Naming an engine may allow less."
            raise UserError(
                f"Nothing meets the budget: the smallest export={self.format.name} of this model takes "
                f"{search.smallest:,} bytes. Use at least budget.gb={least:g} or budget.bits={bits:g}.{other}"
            )
        decision = self._decision(store, ctx, search, limit)
        keys = ctx.decided(decision, lambda: self._keys(search, search.best(search.guessed_costs, limit)))
        builder = Builder()
        options = {key: value for key, value in keys.items() if key != "_target_"}
        scheme: Scheme = builder.instance(Gguf if self.format.name == "gguf" else Gptq, options, "quant")
        refuse(builder.problems)
        Quantize(scheme, self.kv).run(store, ctx)
        self._record(store, ctx, keys)

    def _search(self, store: Store, ctx: Context, rotation: Rotation) -> Search:
        """Its warnings are left to the run that follows the choice."""
        store, scheme = store.copy(), Gguf() if self.format.name == "gguf" else Gptq()
        ctx = replace(ctx, changes=rotate(store, ctx.on_trial(), rotation).changes)
        excluded = {
            row
            for pattern in self.weights.exclude
            for members in scheme.matching(store, pattern, "quant.exclude")
            for row in members
        }
        across_rows = "rows" in self.weights.parts
        return Search(store, ctx, self.format, self.kv, self.parallel, self.engine, excluded, across_rows)

    def _decision(self, store: Store, ctx: Context, search: Search, limit: int) -> Work[dict[str, Any]]:
        store, costs = store.copy(), search.measured_costs()

        def decide() -> dict[str, Any]:
            choice = search.best(costs.result(), limit)
            if self.weights.rotation == "auto" and is_tied(store) and "stream" in possible_rotations(store):
                untied = self._search(store, ctx, "stream")
                if better := _better_choice(untied, search, limit, search.predicted(costs.result(), choice)):
                    return self._keys(untied, better) | {"rotate": "stream"}
            return self._keys(search, choice)

        return Work("budget", decide, costs)

    def _keys(self, search: Search, choice: Choice) -> dict[str, Any]:
        own = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self.weights).items()}
        chosen = search.menu.keys(choice)
        return {"_target_": chosen["_target_"]} | own | chosen

    def _record(self, store: Store, ctx: Context, keys: dict[str, Any]) -> None:
        config, notes, names = ctx.session.config, ctx.session.report.notes, whole_model_of(store).table.stored_names
        chosen: dict[str, dict[str, None]] = defaultdict(dict)
        for row, encoding in encodings_of(store).items():
            chosen[str(encoding)][names[row]] = None
        notes.pop("rules", None)
        notes["chosen"] = {encoding: list(each) for encoding, each in sorted(chosen.items())}
        own = {key: value for key, value in config["stages"][ctx.node.name].items() if key in ("needs", "kv")}
        stages = config["stages"] | {ctx.node.name: {"_target_": "stages.Quantize", **own, "weights": keys}}
        title = "What a budget chose. It gives the same weights without the search."
        ctx.save(RECIPE, recipe_text(config | {"quant": keys, "stages": stages}, title))


def _better_choice(untied: Search, tied: Search, limit: int, kl: float) -> Choice | None:
    """If a rotated stream pays for the head that it adds. It is measured only if the tied model's figures give hope."""
    if untied.smallest > limit:
        return None
    estimated = untied.measured_costs(on=tied).result()
    if ROTATION_GAIN * untied.predicted(estimated, untied.best(estimated, limit)) >= kl:
        return None
    try:
        costs = untied.measured_costs().result()
    except ChangedByRotation:
        return None
    choice = untied.best(costs, limit)
    return choice if untied.predicted(costs, choice) < kl else None
