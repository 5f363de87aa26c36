"""The evaluate stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipeline import Context, Stage, Store, UserError
from pipeline.digest import digest_of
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
        """Without `is_final`, what will be scored is still to be made from the store."""
        if (model := whole_model_of(store)).table.head is None:
            raise UserError(f"{model.folder} has no head, so it has no predictions to score.")
        reference = Reference.of(store, options, ctx, is_final and store == SOURCE.require(store))
        original = whole_model_of(reference.store)
        sight = sight_of(original, ctx) if model.table.stacks["tower"] else Sight()
        samples = options.plan(original, sight, ctx)
        states = Referencing().plan(reference.store, ctx.only_after(LOADER.require(store)), samples)
        return Scorer(samples, reference, states, ctx)

    def work(self, store: Store, *changes: object) -> Work[Metrics]:
        """`changes` say how the store differs from the one that the stage was given."""
        served = Store(with_fused_scales(store), store.facts)
        REFERENCE.set(served, self.states)
        ctx = self.ctx.after(digest_of(changes)) if changes else self.ctx
        return Scoring().plan(served, ctx, self.samples)

    def measure(self, store: Store, *changes: object) -> Score:
        against = self.reference.against(self.ctx)
        figures = self.work(store, *changes).result()
        return Score(
            against,
            ScoredText(self.samples.digest(), figures["tokens"], self.samples.names),
            figures,
        )


@dataclass(frozen=True)
class Evaluate(Stage):
    """Scores the model as it will be served against its float source, on each kind of text."""

    options: Evaluation

    def run(self, store: Store, ctx: Context) -> None:
        ctx.is_idle = not self._will_score(store, ctx)
        if not ctx.is_idle:
            ctx.score(self._work(store.copy(), ctx), self.options.is_asked_for)

    def _will_score(self, store: Store, ctx: Context) -> bool:
        """Warns where the user may have expected a score."""
        if self.options.is_asked_for or self.options.enabled is False:
            return self.options.is_asked_for
        if not calibration_of(store):
            if self.options != Evaluation():
                ctx.warn(
                    "Nothing in this job is scored, so the keys of evaluate had no effect. Add evaluate.enabled=true."
                )
            return False
        if obstacle := _obstacle(store):
            ctx.warn(f"The result is not scored. {obstacle}")
        return not obstacle

    def _work(self, store: Store, ctx: Context) -> Work[Metrics]:
        model, scorer = whole_model_of(store), Scorer.plan(self.options, store, ctx)
        samples, reference = scorer.samples, scorer.reference.store

        def give_up(error: UserError) -> Metrics:
            if self.options.is_asked_for:
                raise error
            ctx.warn(sentence("The result is not scored. {}", private(error)))
            return {}

        def measure() -> Metrics:
            from stages.runtime.runner import CannotRun

            try:
                samples.drawn.result()  # which takes a tokenizer, and a job on token ids may have none
                scorer.reference.against(ctx)
            except UserError as error:
                return give_up(error)
            as_stored = {
                name: ctx.report.as_stored[each]
                for name, each in store.items()
                if each in ctx.report.as_stored
            }
            try:
                score = scorer.measure(Store({**store, **as_stored}, store.facts), *as_stored)
            except CannotRun as error:
                return give_up(error)
            calibration = calibration_of(store) if self.options.path else None
            for kind, share in samples.overlap_with(calibration).items() if calibration else ():
                message = "{:.0%} of the scored windows overlap the calibration samples in {}, which flatters it."
                ctx.warn(sentence(message, share, place(kind)))
            if (
                (kv := KV.get(store))
                and kv.per_rank
                and (self.options.is_asked_for or ctx.report.checkpoints)
            ):
                ctx.warn(
                    "Each KV head is scored with its own scale. For the ranks' scales, evaluate the finished files."
                )
            gaps = _gaps(store, reference, samples, ctx) + overflow(
                score.figures["peak_activation"], model
            )
            for warning in (*gaps, *unequal_scale_warnings(store)):
                ctx.warn(warning)
            if (bound := self.options.max_kl) is not None:
                failures, (kind, kl) = ctx.report.failures, score.worst_kind
                failures += [f"evaluate.max_kl cannot vouch for this output. {gap}" for gap in gaps]
                if not kl <= bound:
                    failures.append(
                        f"The KL divergence on {kind} is {kl:.4g}, above evaluate.max_kl={bound}."
                    )
            is_as_loaded = store == SOURCE.require(
                store
            )  # so that the size of its files is that of what was scored
            stored = sum(path.stat().st_size for path in model.files) if is_as_loaded else None
            return score.as_metrics() | {"parameters": model.table.parameters, "bytes": stored}

        # What the files round further is known only once every export has been planned, so it is planned again then.
        planned = scorer.work(store)
        return Work(planned.label, measure, *planned.inputs, cost=planned.cost, key=planned.key)


def _obstacle(store: Store) -> str | None:
    """To a score that nobody asked for, which must neither fail the job nor fetch another model."""
    if whole_model_of(store).table.head is None:
        return "The model has no head that predicts tokens."
    if not is_float(SOURCE.require(store)):
        return "Its source is quantized already. Name the float model in evaluate.reference."
    return None


def _gaps(store: Store, reference: Store, samples: Samples, ctx: Context) -> list[str]:
    """Why the score may not be that of what is written."""
    report, gaps = ctx.report, []
    if reference == store and not report.checkpoints:
        gaps.append("The model is scored against itself. Name its source in evaluate.reference.")
    if not is_original(reference):
        gaps.append(
            "The reference was quantized before, so the score leaves out what that cost. "
            "If there is a float original, name it in evaluate.reference."
        )
    written = [recorded(facts) for facts in report.checkpoints.values()]
    if any(sample.pictures for sample in samples.drawn.result()) and any(
        each.is_blind for each in written
    ):
        gaps.append("The score counts answers about pictures, which the output can no longer see.")
    if unseen := [name for provenance in written for name in provenance.unscored]:
        gaps.append(
            f"The score leaves out the rounding of {listed(unseen, 'and', limit=3)}, which export.like has."
        )
    if unscored := [
        option for each in (provenance_of(store), *written) for option in each.departures
    ]:
        gaps.append(
            f"The score leaves out the {listed(dict.fromkeys(unscored), 'and')} of the rank files."
        )
    if ctx.changed_later:
        later = listed((f"stages.{name}" for name in ctx.changed_later), "and")
        gaps.append(
            f"The score leaves out what {later} changes. Score the finished files with recipe=evaluate."
        )
    return gaps
