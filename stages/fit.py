"""The fit stage.

It chooses an encoding for each layer, says that choice as ordinary keys of `quant`, and runs the
quantize stage with them. `budgets/search.py` has the words: unit, option, choice and cost.

The choice needs measurements, so `run` is called more than once. At first `ctx.decided` gives it a
guess, and a plan ends there. A real run then calls `decide`, and plans again with its result.
"""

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
from stages.schemes.selection import weights_in
from stages.transforms.rotation import (
    ChangedByRotation,
    Rotation,
    has_drafter,
    possible_rotations,
    rotate,
)

ROTATION_GAIN = 0.8  # the share of the KL that a rotated stream leaves at best
GUESSED = (
    "The encodings are a guess. "
    "A run measures the model, and then chooses those that meet the budget."
)
ATTEMPTS = (
    f"budget.kl solves and scores up to {SOLVES} times, and the plan's time is that of one attempt."
)
GUESSED_BITS = 5  # for each weight, in the plan of a budget.kl


@dataclass(frozen=True)
class Budget:
    """What the output must keep to: a size, or the KL of its worst kind of text.

    The size is that of the weight files, in gigabytes of 10^9 bytes or in bits for each weight.
    """

    gb: Positive | None = None
    bits: Positive | None = None
    kl: Positive | None = None
    context: Count | None = None  # the tokens whose KV cache `gb` holds too

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.gb, self.bits, self.kl) if bound is not None]
        if len(bounds) != 1:
            raise UserError(
                "Give the budget as budget.kl, as budget.gb or as budget.bits, "
                "and only as one of them."
            )


@dataclass(frozen=True)
class Candidates:
    """The options for one form of the model, and what they cost.

    There are two forms: rotated as `quant` asks, and with a rotated stream that unties the head.
    """

    search: Search
    costs: Costs
    keys: dict[str, Any]  # the keys of `quant` that give this form of the model


@dataclass(frozen=True)
class Fitted(Rotating):
    """The keys of `quant` that a budget leaves to the user."""

    effort: Effort = "best"

    def apply(self, *_: Any) -> None:
        raise UserError("quant=fit needs a budget. Use recipe=fit.")


@dataclass(frozen=True)
class Fit(Stage):
    """Quantizes as accurately as a size allows, or as small as a KL does.

    It saves its choice as a recipe of plain rules.
    """

    weights: Fitted
    budget: Budget
    format: Format
    kv: KvCache = KvCache()
    parallel: Parallel = Parallel()
    engine: EngineName | None = None
    evaluate: Evaluation = Evaluation()  # what budget.kl is scored on

    def __post_init__(self) -> None:
        self.menu  # noqa: B018, as reading it refuses a format that has no menu
        if self.budget.kl and self.evaluate.enabled is False:
            raise UserError("budget.kl needs a score. Leave out evaluate.enabled=false.")

    @property
    def menu(self) -> Menu:
        if not self.format.menu:
            mixing = sorted(f"export={format.name}" for format in FORMATS if format.menu)
            raise UserError(f"A budget mixes encodings, which needs {listed(mixing)}.")
        return self.format.menu

    def run(self, store: Store, ctx: Context) -> None:
        refuse_rounding_twice(store)
        self._refuse_long_context(store)
        search = self._search(store, ctx, self.weights.rotation)
        floats = store.copy()
        costs = search.measured_costs()
        parameters = self.format.parameters(store)
        if bound := self.budget.kl:
            scorer = self._scorer(floats, ctx)
            limit = max(search.smallest, GUESSED_BITS * parameters // 8)
            decide = partial(self._for_quality, floats, ctx, search, costs, bound, scorer)
            # A budget.kl may come to 8 bits, and each attempt's solution stays in the cache.
            cost = Cost(cached=lambda: (2 * SOLVES - 1) * parameters, scratch=parameters)
            caveats = [GUESSED, ATTEMPTS]
        else:
            limit = self._limit(search, parameters)
            decide = partial(self._for_size, floats, ctx, search, costs, limit)
            cost = Cost()
            caveats = [GUESSED]

        guessed = Candidates(search, search.guessed_costs, keys={})
        guess = self._keys(guessed, search.likely_best(guessed.costs, limit))
        keys = ctx.decided(Work("budget", decide, costs, cost=cost), guess, caveats=caveats)
        self._quantize(store, ctx, keys)
        MEASURED.set(store, True)
        self._record(store)
        self._save_recipe(ctx, keys)

    def _scorer(self, floats: Store, ctx: Context) -> Scorer:
        """Plans what the attempts at budget.kl are scored on, and against."""
        # The text that is scored has no part in the measurements and solutions, so it stays out of
        # their keys.
        scorer = Scorer.plan(self.evaluate, floats, ctx.aside(), is_final=False)
        if not (self.evaluate.reference or is_original(scorer.reference.store)):
            raise UserError(
                "budget.kl would be measured against weights that were quantized before. "
                "Name the float original in evaluate.reference or, "
                "to keep near those very weights, name them."
            )
        return scorer

    def _refuse_long_context(self, store: Store) -> None:
        positions = whole_model_of(store).positions
        if self.budget.context and self.budget.context > positions:
            raise UserError(
                f"The model takes {positions:,} tokens at most. "
                f"Use budget.context={positions} or less."
            )

    def _kv_bytes(self, search: Search) -> int:
        """The size of the KV cache for budget.context, or 0 without one."""
        if not self.budget.context:
            return 0
        served = search.store.copy()
        self.kv.apply(
            served, lambda: Peaks(attention=True).plan(search.store, search.ctx.on_trial())
        )
        return self.format.kv_size(served).at(self.budget.context)

    def _limit(self, search: Search, parameters: int) -> int:
        """The bytes that the weight files may take. Refuses a budget that nothing meets."""
        kv_bytes = self._kv_bytes(search)
        if self.budget.gb:
            limit = round(min(self.budget.gb * 1e9, sys.maxsize)) - kv_bytes
        else:
            limit = int(min((self.budget.bits or 0) * parameters / 8, sys.maxsize))
        if search.smallest <= limit:
            return limit
        # Both are rounded up, to four and to two decimals, so that they can be used as they are.
        least_gb = math.ceil((search.smallest + kv_bytes) / 1e5) / 1e4
        least_bits = math.ceil(800 * search.smallest / parameters) / 100
        message = (
            f"Nothing meets the budget: the smallest export={self.format.name} of this model "
            f"takes {search.smallest:,} bytes"
        )
        if kv_bytes:
            message += f", and the KV cache for budget.context {kv_bytes:,}"
        message += f". Use at least budget.gb={least_gb:g} or budget.bits={least_bits:g}."
        readers = [engine for engine in ENGINES.values() if self.format.name in engine.formats]
        if not self.engine and len(readers) > 1:
            message += " Naming an engine may allow less."
        raise UserError(message)

    def _quantize(self, store: Store, ctx: Context, keys: dict[str, Any]) -> None:
        """Runs the quantize stage, with these keys as its `quant`."""
        builder = Builder()
        scheme: Scheme = builder.instance(self.menu.scheme, keys, "quant")
        refuse(builder.problems)
        Quantize(scheme, self.kv).run(store, ctx)

    def _search(self, store: Store, ctx: Context, rotation: Rotation) -> Search:
        """A search over a copy of the store, rotated as asked.

        The rotation's warnings are left to the run that follows the choice, so it is planned on
        trial. The search gets the real context, with the rotation added to its cache keys.
        """
        store = store.copy()
        scheme = self.menu.scheme(exclude=self.weights.exclude)
        after_rotation = rotate(store, ctx.on_trial(), rotation)
        return Search(
            store=store,
            ctx=replace(ctx, changes=after_rotation.changes),
            format=self.format,
            menu=self.menu,
            kv=self.kv,
            parallel=self.parallel,
            engine=self.engine,
            excluded=weights_in(scheme.left_out(store)),
            parts=self.weights.parts,
        )

    def _for_size(
        self, store: Store, ctx: Context, search: Search, costs: Work[Costs], limit: int
    ) -> dict[str, Any]:
        """The keys of `quant` for the most accurate choice within `limit` bytes."""
        measured = Candidates(search, costs.result(), keys={})
        candidates = self._candidates(store, ctx, measured, limit)
        return self._keys(candidates, candidates.search.best(candidates.costs, limit))

    def _for_quality(
        self,
        store: Store,
        ctx: Context,
        search: Search,
        costs: Work[Costs],
        bound: float,
        scorer: Scorer,
    ) -> dict[str, Any]:
        """The keys of `quant` for the smallest attempt that scores a KL of at most `bound`.

        The solutions are cached, so the run that follows the choice does not solve it again.
        """
        scorer.samples.drawn.result()  # a bad text is refused before the long work
        measured = Candidates(search, costs.result(), keys={})
        likely_size = search.size_of(search.smallest_under(measured.costs, bound / USUAL_RATIO))
        candidates = self._candidates(store, ctx, measured, likely_size)
        size_of = candidates.search.size_of

        def choose(kl: float) -> tuple[Choice, float]:
            choice = candidates.search.smallest_under(candidates.costs, kl)
            return choice, candidates.search.predicted(candidates.costs, choice)

        def score(choice: Choice) -> float:
            if "sequential" not in self.weights.parts:
                self._expect_choices_near(choice, candidates, store, ctx)
            keys = self._keys(candidates, choice)
            trial = store.copy()
            self._quantize(trial, ctx, keys)
            as_stored = self.format.as_stored(trial)
            trial |= as_stored
            kind, kl = scorer.measure(trial, keys, self.kv, *as_stored).worst_kind
            ctx.progress.say(
                f"budget: {size(size_of(choice))} scores a KL of {kl:.4g} on its worst kind, {kind}"
            )
            return kl

        attempts = attempts_at(bound, choose, score)
        good_enough = [attempt.choice for attempt in attempts if attempt.scored <= bound]
        if not good_enough:
            best = min(attempts, key=lambda attempt: attempt.scored)
            raise UserError(
                f"Nothing that was tried meets budget.kl={bound:g}. The best, of "
                f"{size(size_of(best.choice))}, scores {best.scored:.4g} on its worst kind. "
                "Raise budget.kl above that, or serve the float model."
            )
        return self._keys(candidates, min(good_enough, key=size_of))

    def _expect_choices_near(
        self, choice: Choice, candidates: Candidates, store: Store, ctx: Context
    ) -> None:
        """Wishes for the solutions that the later attempts are likely to choose.

        One walk on the float model's inputs can then solve them all.
        """
        search = candidates.search
        kl = search.predicted(candidates.costs, choice)
        for likely in search.spanning(candidates.costs, kl / LIKELY_FACTOR, kl * LIKELY_FACTOR):
            trial = store.copy()
            self._quantize(trial, ctx.on_trial(), self._keys(candidates, likely))
            ctx.expect(trial.values())

    def _candidates(self, store: Store, ctx: Context, tied: Candidates, limit: int) -> Candidates:
        """The candidates to choose among: `tied`, or else those of a rotated stream.

        `tied` are those of the model as `quant` rotates it, whether or not its head is tied.
        Rotating the stream unties the head, so it is chosen only if it pays for the head's bytes.
        """
        if self._may_untie(store):
            with suppress(ChangedByRotation):
                untied = self._search(store, ctx, "stream")
                if costs := _costs_if_better(untied, tied, limit):
                    return Candidates(untied, costs, keys={"rotate": "stream"})
        return tied

    def _may_untie(self, store: Store) -> bool:
        """Whether the head is tied, and the budget is free to rotate the stream."""
        if self.weights.rotation != "auto" or provenance_of(store).rotation:
            return False
        return is_tied(store) and not has_drafter(store) and "stream" in possible_rotations(store)

    def _keys(self, candidates: Candidates, choice: Choice) -> dict[str, Any]:
        """A choice as plain keys of `quant`, together with those that the user set."""
        user_keys = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(self.weights).items()
        }
        return user_keys | candidates.search.menu.keys(choice) | candidates.keys

    def _record(self, store: Store) -> None:
        """Records which tensors got each encoding, in place of the rules that say so."""
        stored_names = whole_model_of(store).table.stored_names
        by_encoding: dict[str, dict[str, None]] = defaultdict(dict)  # names, as ordered sets
        for info, encoding in encodings_of(store).items():
            by_encoding[str(encoding)][stored_names[info]] = None
        budgeted = {encoding: list(names) for encoding, names in sorted(by_encoding.items())}
        record(store, context=self.budget.context, rules={}, budgeted=budgeted)

    def _save_recipe(self, ctx: Context, keys: dict[str, Any]) -> None:
        """Saves the job's recipe, with a plain quantize stage in place of this one."""
        recipe = ctx.recipe
        quant = {"_target_": f"stages.{self.menu.scheme.__name__}"} | keys
        this_stage = recipe["stages"][ctx.node.name]
        kept = {key: value for key, value in this_stage.items() if key in ("needs", "kv")}
        quantize_stage = {"_target_": "stages.Quantize", **kept, "weights": quant}
        stages = recipe["stages"] | {ctx.node.name: quantize_stage}
        title = "What a budget chose. It gives the same weights without the search."
        ctx.save(RECIPE, recipe_text(recipe | {"quant": quant, "stages": stages}, title))


def _costs_if_better(untied: Search, tied: Candidates, limit: int) -> Costs | None:
    """The untied model's costs, if they predict a lower KL within `limit` than the tied one's.

    Measuring them takes another pass for gradients. So they are first estimated from the tied
    model's, and measured only if that estimate, times `ROTATION_GAIN`, would win.
    """

    def kl_of(search: Search, costs: Costs) -> float:
        return search.predicted(costs, search.likely_best(costs, limit))

    if untied.smallest > limit:
        return None
    tied_kl = kl_of(tied.search, tied.costs)
    unrotated_costs = untied.measured_costs(on=tied.search).result()
    if ROTATION_GAIN * kl_of(untied, unrotated_costs) >= tied_kl:
        return None
    costs = untied.measured_costs().result()
    return costs if kl_of(untied, costs) < tied_kl else None
