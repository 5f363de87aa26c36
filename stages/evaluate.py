"""The evaluate stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline import Context, Stage, Store, UserError
from pipeline.digest import digest_of
from pipeline.entry import Entry
from pipeline.errors import listed
from pipeline.text import place, private, sentence
from pipeline.work import Work
from stages.data.evaluation import Evaluation
from stages.data.picture_plan import Sight
from stages.data.samples import Samples, calibration_of
from stages.models.fused_scales import unequal_scale_warnings, with_fused_scales
from stages.models.kv_scales import KV
from stages.models.manifests import recorded
from stages.models.model import LOADER, SOURCE, whole_model_of
from stages.models.processor import sight_of
from stages.models.provenance import provenance_of
from stages.passes.overflow import overflow
from stages.passes.scores import Score, ScoredText
from stages.passes.scoring import REFERENCE, ReferenceStates, Referencing, Scoring
from stages.reference import Reference, is_float, is_original

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Scorer:
    """What a model is scored on, and against."""

    samples: Samples
    reference: Reference
    states: Work[ReferenceStates]  # cached for every model that is scored against that reference
    ctx: Context

    @staticmethod
    def plan(options: Evaluation, store: Store, ctx: Context, is_final: bool = True) -> Scorer:
        """Finds the reference, and plans the samples and the reference's run over them.

        `is_final` says that this very store will be scored. A budget passes false, as it gives the
        float model and scores what it then makes of that.
        """
        model = whole_model_of(store)
        if model.table.head is None:
            raise UserError(f"{model.folder} has no head, so it has no predictions to score.")
        is_as_loaded = is_final and store == SOURCE.require(store)
        reference = Reference.of(store, options, ctx, is_as_loaded)
        original = whole_model_of(reference.store)
        sight = sight_of(original, ctx) if model.table.stacks["tower"] else Sight()
        samples = options.plan(original, sight, ctx)
        # The reference's run is keyed by the load stage alone, so jobs that differ later share it.
        after_loading = ctx.only_after(LOADER.require(store))
        states = Referencing().plan(reference.store, after_loading, samples)
        return Scorer(samples, reference, states, ctx)

    def work(self, store: Store, *changes: object) -> Work[Metrics]:
        """Plans the scoring of a store.

        `changes` say how the store differs from the one that the stage was given. They go only
        into the cache key, so any values will do that tell such stores apart.
        """
        served = Store(with_fused_scales(store), store.facts)
        REFERENCE.set(served, self.states)
        ctx = self.ctx.after(digest_of(changes)) if changes else self.ctx
        return Scoring().plan(served, ctx, self.samples)

    def measure(self, store: Store, *changes: object) -> Score:
        """Scores a store now. `changes` are as for `work`."""
        against = self.reference.against(self.ctx)
        figures = self.work(store, *changes).result()
        text = ScoredText(self.samples.digest(), figures["tokens"], self.samples.names)
        return Score(against, text, figures)


@dataclass(frozen=True)
class Evaluate(Stage):
    """Scores the model as it will be served against its float source, on each kind of text."""

    options: Evaluation

    def run(self, store: Store, ctx: Context) -> None:
        ctx.is_idle = not self._will_score(store, ctx)
        if not ctx.is_idle:
            ctx.score(self._work(store.copy(), ctx), self.options.is_asked_for)

    def _will_score(self, store: Store, ctx: Context) -> bool:
        """Whether the store is scored. If not, it warns where the user may have expected it."""
        if self.options.is_asked_for:
            return True
        if self.options.enabled is False:
            return False
        if not calibration_of(store):
            if self.options != Evaluation():
                ctx.warn(
                    "Nothing in this job is scored, so the keys of evaluate had no effect. "
                    "Add evaluate.enabled=true."
                )
            return False
        if obstacle := _obstacle(store):
            ctx.warn(f"The result is not scored. {obstacle}")
            return False
        return True

    def _work(self, store: Store, ctx: Context) -> Work[Metrics]:
        scorer = Scorer.plan(self.options, store, ctx)
        # What the files round further is known only once every export has been planned, so
        # `_measure` plans the scoring again.
        planned = scorer.work(store)
        measure = partial(self._measure, scorer, store, ctx)
        return Work(planned.label, measure, *planned.inputs, cost=planned.cost, key=planned.key)

    def _measure(self, scorer: Scorer, store: Store, ctx: Context) -> Metrics:
        """Scores the store as its files hold it, and warns of what the score does not tell."""
        from stages.runtime.runner import CannotRun

        try:
            # Drawing takes a tokenizer, and a job on token ids may have none.
            scorer.samples.drawn.result()
            scorer.reference.against(ctx)
        except UserError as error:
            return self._give_up(error, ctx)
        rounded_further = _rounded_further(store, ctx)
        as_stored = Store({**store, **rounded_further}, store.facts)
        try:
            score = scorer.measure(as_stored, *rounded_further)
        except CannotRun as error:
            return self._give_up(error, ctx)

        model = whole_model_of(store)
        self._warn_of_overlap(scorer.samples, store, ctx)
        self._warn_of_kv_scales(store, ctx)
        gaps = _gaps(store, scorer.reference.store, scorer.samples, ctx)
        gaps += overflow(score.figures["peak_activation"], model)
        for warning in (*gaps, *unequal_scale_warnings(store)):
            ctx.warn(warning)
        self._check_bound(score, gaps, ctx)

        file_bytes = None
        if store == SOURCE.require(store):  # only then do the model's files hold what was scored
            file_bytes = sum(path.stat().st_size for path in model.files)
        return score.as_metrics() | {"parameters": model.table.parameters, "bytes": file_bytes}

    def _give_up(self, error: UserError, ctx: Context) -> Metrics:
        """Raises the error if the user asked for a score, and otherwise only warns of it."""
        if self.options.is_asked_for:
            raise error
        ctx.warn(sentence("The result is not scored. {}", private(error)))
        return {}

    def _warn_of_overlap(self, samples: Samples, store: Store, ctx: Context) -> None:
        """Warns if the user's own text was also calibrated on."""
        if not self.options.path:
            return
        calibration = calibration_of(store)
        if not calibration:
            return
        message = (
            "{:.0%} of the scored windows overlap the calibration samples in {}, which flatters it."
        )
        for kind, share in samples.overlap_with(calibration).items():
            ctx.warn(sentence(message, share, place(kind)))

    def _warn_of_kv_scales(self, store: Store, ctx: Context) -> None:
        kv = KV.get(store)
        if kv and kv.per_rank and (self.options.is_asked_for or ctx.report.checkpoints):
            ctx.warn(
                "Each KV head is scored with its own scale. "
                "For the ranks' scales, evaluate the finished files."
            )

    def _check_bound(self, score: Score, gaps: list[str], ctx: Context) -> None:
        """Fails the job if the score is above evaluate.max_kl, or has gaps."""
        bound = self.options.max_kl
        if bound is None:
            return
        failures = ctx.report.failures
        kind, kl = score.worst_kind
        for gap in gaps:
            failures.append(f"evaluate.max_kl cannot vouch for this output. {gap}")
        if not kl <= bound:  # a NaN fails too
            failures.append(
                f"The KL divergence on {kind} is {kl:.4g}, above evaluate.max_kl={bound}."
            )


def _rounded_further(store: Store, ctx: Context) -> dict[str, Entry]:
    """The tensors that an export stores more coarsely than the store has them, in that form."""
    as_stored = ctx.report.as_stored
    return {name: as_stored[entry] for name, entry in store.items() if entry in as_stored}


def _obstacle(store: Store) -> str | None:
    """What stands in the way of a score that nobody asked for, if anything does.

    Such a score must neither fail the job nor fetch another model.
    """
    if whole_model_of(store).table.head is None:
        return "The model has no head that predicts tokens."
    if not is_float(SOURCE.require(store)):
        return "Its source is quantized already. Name the float model in evaluate.reference."
    return None


def _gaps(store: Store, reference: Store, samples: Samples, ctx: Context) -> list[str]:
    """Why the score may not be that of what is written."""
    report = ctx.report
    gaps = []
    if reference == store and not report.checkpoints:
        gaps.append("The model is scored against itself. Name its source in evaluate.reference.")
    if not is_original(reference):
        gaps.append(
            "The reference was quantized before, so the score leaves out what that cost. "
            "If there is a float original, name it in evaluate.reference."
        )
    written = [recorded(facts) for facts in report.checkpoints.values()]
    has_pictures = any(sample.pictures for sample in samples.drawn.result())
    if has_pictures and any(provenance.is_blind for provenance in written):
        gaps.append("The score counts answers about pictures, which the output can no longer see.")

    unscored: list[str] = []
    for provenance in written:
        unscored += provenance.unscored
    if unscored:
        names = listed(unscored, "and", limit=3)
        gaps.append(f"The score leaves out the rounding of {names}, which export.like has.")

    # These are settings in which the model that TensorRT-LLM builds differs from the one we run.
    departures: list[str] = []
    for provenance in (provenance_of(store), *written):
        departures += provenance.departures
    if departures:
        options = listed(dict.fromkeys(departures), "and")
        gaps.append(f"The score leaves out the {options} of the rank files.")

    if ctx.changed_later:
        later = listed((f"stages.{name}" for name in ctx.changed_later), "and")
        gaps.append(
            f"The score leaves out what {later} changes. "
            "Score the finished files with recipe=evaluate."
        )
    return gaps
