"""The fit stage."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from rich.filesize import decimal as size

from pipeline import Context, Stage, Store, UserError
from pipeline.errors import listed, refuse
from pipeline.options import Builder, Count, Positive
from pipeline.recipe_file import RECIPE, recipe_text
from pipeline.work import Cost, Work
from stages.budgets.quality import LIKELY_FACTOR, SOLVES, USUAL_RATIO, attempts_at
from stages.budgets.search import Costs, Search
from stages.data.evaluation import Evaluation
from stages.data.samples import MEASURED
from stages.engines import ENGINES, EngineName
from stages.evaluate import Scorer
from stages.formats.checkpoint import FORMATS
from stages.formats.format import Format
from stages.models.model import encodings_of, is_tied, refuse_rounding_twice, whole_model_of
from stages.models.provenance import provenance_of, record
from stages.models.sharding import Parallel
from stages.numerics.efforts import Effort
from stages.passes.statistics import Peaks
from stages.quantize import Quantize
from stages.reference import is_original
from stages.schemes.kv_cache import KvCache
from stages.schemes.menu import Choice, Menu
from stages.schemes.scheme import Rotating, Scheme
from stages.transforms.rotation import (
    ChangedByRotation,
    Rotation,
    has_drafter,
    possible_rotations,
    rotate,
)

ROTATION_GAIN = 0.8  # the share of the KL that a rotated stream leaves at best
GUESSED = "The encodings are a guess. A run measures the model, and then chooses those that meet the budget."
ATTEMPTS = (
    f"budget.kl solves and scores up to {SOLVES} times, and the plan's time is that of one attempt."
)
GUESSED_BITS = 5  # for each weight, in the plan of a budget.kl


@dataclass(frozen=True)
class Budget:
    """The weight files' size, in gigabytes of 10^9 bytes or in bits for each weight; or the worst kind's KL."""

    gb: Positive | None = None
    bits: Positive | None = None
    kl: Positive | None = None
    context: Count | None = None  # the tokens whose KV cache `gb` holds too

    def __post_init__(self) -> None:
        if [self.gb, self.bits, self.kl].count(None) != 2:
            raise UserError(
                "Give the budget as budget.kl, as budget.gb or as budget.bits, and only as one of them."
            )


@dataclass(frozen=True)
class Candidates:
    """A search, what its options were measured to cost, and the keys of `quant` that give its form of the model."""

    search: Search
    costs: Costs
    keys: dict[str, Any]


@dataclass(frozen=True)
class Fitted(Rotating):
    """The keys of `quant` that a budget leaves to the user."""

    effort: Effort = "best"

    def apply(self, *_: Any) -> None:
        raise UserError("quant=fit needs a budget. Use recipe=fit.")


@dataclass(frozen=True)
class Fit(Stage):
    """Quantizes as accurately as a size allows or as small as a KL does, and saves its choice as plain rules."""

    weights: Fitted
    budget: Budget
    format: Format
    kv: KvCache = KvCache()
    parallel: Parallel = Parallel()
    engine: EngineName | None = None
    evaluate: Evaluation = Evaluation()  # what budget.kl is scored on

    def __post_init__(self) -> None:
        self.menu  # noqa: B018
        if self.budget.kl and self.evaluate.enabled is False:
            raise UserError("budget.kl needs a score. Leave out evaluate.enabled=false.")

    @property
    def menu(self) -> Menu:
        if not self.format.menu:
            mixing = listed(sorted(f"export={each.name}" for each in FORMATS if each.menu))
            raise UserError(f"A budget mixes encodings, which needs {mixing}.")
        return self.format.menu

    def run(self, store: Store, ctx: Context) -> None:
        refuse_rounding_twice(store)
        self._refuse_long_context(store)
        search, floats = self._search(store, ctx, self.weights.rotation), store.copy()
        costs, parameters = search.measured_costs(), self.format.parameters(store)
        if bound := self.budget.kl:
            # The text that is scored has no part in the measurements and solutions, so it stays out of their keys.
            scorer = Scorer.plan(self.evaluate, floats, ctx.aside(), is_final=False)
            if not (self.evaluate.reference or is_original(scorer.reference.store)):
                raise UserError(
                    "budget.kl would be measured against weights that were quantized before. Name the float original "
                    "in evaluate.reference or, to keep near those very weights, name them."
                )
            limit = max(search.smallest, GUESSED_BITS * parameters // 8)
            decide = partial(self._for_quality, floats, ctx, search, costs, bound, scorer)
        else:
            limit = self._limit(search, parameters)
            decide = partial(self._for_size, floats, ctx, search, costs, limit)

        guess = self._keys(
            Candidates(search, search.guessed_costs, {}),
            search.likely_best(search.guessed_costs, limit),
        )
        # A budget.kl may come to 8 bits, and each attempt's solution stays in the cache.
        cost = (
            Cost(cached=lambda: (2 * SOLVES - 1) * parameters, scratch=parameters)
            if bound
            else Cost()
        )
        caveats = [GUESSED, ATTEMPTS] if bound else [GUESSED]
        keys = ctx.decided(Work("budget", decide, costs, cost=cost), guess, caveats=caveats)
        self._quantize(store, ctx, keys)
        MEASURED.set(store, True)
        self._record(store, ctx, keys)

    def _refuse_long_context(self, store: Store) -> None:
        positions = whole_model_of(store).positions
        if self.budget.context and self.budget.context > positions:
            raise UserError(
                f"The model takes {positions:,} tokens at most. Use budget.context={positions} or less."
            )

    def _kv_bytes(self, search: Search) -> int:
        """Of the cache for budget.context."""
        if not self.budget.context:
            return 0
        served = search.store.copy()
        self.kv.apply(
            served, lambda: Peaks(attention=True).plan(search.store, search.ctx.on_trial())
        )
        return self.format.kv_size(served).at(self.budget.context)

    def _limit(self, search: Search, parameters: int) -> int:
        """The bytes that the weight files may take."""
        kv_bytes = self._kv_bytes(search)
        if self.budget.gb:
            limit = round(min(self.budget.gb * 1e9, sys.maxsize)) - kv_bytes
        else:
            limit = int(min((self.budget.bits or 0) * parameters / 8, sys.maxsize))
        if search.smallest <= limit:
            return limit
        least_gb = math.ceil((search.smallest + kv_bytes) / 1e5) / 1e4
        least_bits = math.ceil(800 * search.smallest / parameters) / 100
        message = (
            f"Nothing meets the budget: the smallest export={self.format.name} of this model takes "
        )
        message += f"{search.smallest:,} bytes"
        if kv_bytes:
            message += f", and the KV cache for budget.context {kv_bytes:,}"
        message += f". Use at least budget.gb={least_gb:g} or budget.bits={least_bits:g}."
        readers = [engine for engine in ENGINES.values() if self.format.name in engine.formats]
        if not self.engine and len(readers) > 1:
            message += " Naming an engine may allow less."
        raise UserError(message)

    def _quantize(self, store: Store, ctx: Context, keys: dict[str, Any]) -> None:
        scheme: Scheme = (builder := Builder()).instance(self.menu.scheme, keys, "quant")
        refuse(builder.problems)
        Quantize(scheme, self.kv).run(store, ctx)

    def _search(self, store: Store, ctx: Context, rotation: Rotation) -> Search:
        """Its warnings are left to the run that follows the choice."""
        store, scheme = store.copy(), self.menu.scheme(exclude=self.weights.exclude)
        ctx = replace(ctx, changes=rotate(store, ctx.on_trial(), rotation).changes)
        excluded = {
            info for sets in scheme.left_out(store).values() for members in sets for info in members
        }
        return Search(
            store,
            ctx,
            self.format,
            self.menu,
            self.kv,
            self.parallel,
            self.engine,
            excluded,
            self.weights.parts,
        )

    def _for_size(
        self, store: Store, ctx: Context, search: Search, costs: Work[Costs], limit: int
    ) -> dict[str, Any]:
        found = self._candidates(store, ctx, Candidates(search, costs.result(), {}), limit)
        return self._keys(found, found.search.best(found.costs, limit))

    def _for_quality(
        self,
        store: Store,
        ctx: Context,
        search: Search,
        costs: Work[Costs],
        bound: float,
        scorer: Scorer,
    ) -> dict[str, Any]:
        """The solutions are cached, so the run that follows the choice does not solve it again."""
        scorer.samples.drawn.result()  # a bad text is refused before the long work
        likely = search.size_of(search.smallest_under(costs.result(), bound / USUAL_RATIO))
        found = self._candidates(store, ctx, Candidates(search, costs.result(), {}), likely)

        def choose(kl: float) -> tuple[Choice, float]:
            choice = found.search.smallest_under(found.costs, kl)
            return choice, found.search.predicted(found.costs, choice)

        def score(choice: Choice) -> float:
            if "sequential" not in self.weights.parts:
                self._expect_choices_near(choice, found, store, ctx)
            keys, trial = self._keys(found, choice), store.copy()
            self._quantize(trial, ctx, keys)
            as_stored = self.format.as_stored(trial)
            trial |= as_stored
            kind, kl = scorer.measure(trial, keys, self.kv, *as_stored).worst_kind
            ctx.progress.say(
                f"budget: {size(found.search.size_of(choice))} scores a KL of {kl:.4g} on its worst kind, {kind}"
            )
            return kl

        attempts = attempts_at(bound, choose, score)
        if not (met := [each.choice for each in attempts if each.scored <= bound]):
            best = min(attempts, key=lambda each: each.scored)
            raise UserError(
                f"Nothing that was tried meets budget.kl={bound:g}. The best, of "
                f"{size(found.search.size_of(best.choice))}, scores {best.scored:.4g} on its worst kind. "
                "Raise budget.kl above that, or serve the float model."
            )
        return self._keys(found, min(met, key=found.search.size_of))

    def _expect_choices_near(
        self, choice: Choice, found: Candidates, store: Store, ctx: Context
    ) -> None:
        """One walk on the float model's inputs can then solve what the later attempts are likely to choose."""
        kl = found.search.predicted(found.costs, choice)
        for likely in found.search.spanning(found.costs, kl / LIKELY_FACTOR, kl * LIKELY_FACTOR):
            trial = store.copy()
            self._quantize(trial, ctx.on_trial(), self._keys(found, likely))
            ctx.expect(trial.values())

    def _candidates(self, store: Store, ctx: Context, tied: Candidates, limit: int) -> Candidates:
        """Those of a rotated stream instead, if that pays for the head that it adds."""
        may_rotate = self.weights.rotation == "auto" and not provenance_of(store).rotation
        if (
            may_rotate
            and is_tied(store)
            and not has_drafter(store)
            and "stream" in possible_rotations(store)
        ):
            with suppress(ChangedByRotation):
                if costs := _costs_if_better(
                    untied := self._search(store, ctx, "stream"), tied, limit
                ):
                    return Candidates(untied, costs, {"rotate": "stream"})
        return tied

    def _keys(self, found: Candidates, choice: Choice) -> dict[str, Any]:
        own = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(self.weights).items()
        }
        return own | found.search.menu.keys(choice) | found.keys

    def _record(self, store: Store, ctx: Context, keys: dict[str, Any]) -> None:
        config, names = ctx.recipe, whole_model_of(store).table.stored_names
        chosen: dict[str, dict[str, None]] = defaultdict(dict)
        for info, encoding in encodings_of(store).items():
            chosen[str(encoding)][names[info]] = None
        record(store, context=self.budget.context)
        record(
            store,
            rules={},
            budgeted={encoding: list(each) for encoding, each in sorted(chosen.items())},
        )
        keys = {"_target_": f"stages.{self.menu.scheme.__name__}"} | keys
        own = {
            key: value
            for key, value in config["stages"][ctx.node.name].items()
            if key in ("needs", "kv")
        }
        stages = config["stages"] | {
            ctx.node.name: {"_target_": "stages.Quantize", **own, "weights": keys}
        }
        title = "What a budget chose. It gives the same weights without the search."
        ctx.save(RECIPE, recipe_text(config | {"quant": keys, "stages": stages}, title))


def _costs_if_better(untied: Search, tied: Candidates, limit: int) -> Costs | None:
    """They are measured only if the tied model's figures give hope."""

    def kl_of(search: Search, costs: Costs) -> float:
        return search.predicted(costs, search.likely_best(costs, limit))

    if untied.smallest > limit:
        return None
    kl = kl_of(tied.search, tied.costs)
    if ROTATION_GAIN * kl_of(untied, untied.measured_costs(on=tied.search).result()) >= kl:
        return None
    costs = untied.measured_costs().result()
    return costs if kl_of(untied, costs) < kl else None
