"""The evaluate stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline import Context, Stage, Store, UserError
from pipeline.entry import upstream
from pipeline.errors import listed
from pipeline.manifest import Manifest
from pipeline.options import Count, Location
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.data.source import Data
from stages.formats.format import DEPARTURES
from stages.load import Checkpoint
from stages.models.fused_scales import unequal_scale_warnings, with_fused_scales
from stages.models.kv_scales import KV
from stages.models.model import SOURCE, is_quantized, model_of, whole_model_of
from stages.passes.footprint import footprint
from stages.passes.overflow import overflow
from stages.sources.companions import WEIGHTS, matches

ANCESTORS = 16


@dataclass(frozen=True)
class Evaluation:
    """The `evaluate` options."""

    path: Location = None
    samples: Count = 32
    seq_len: Count | None = None
    column: str | None = None
    separator: str | None = None
    reference: Location = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        if self.path is None and (self.reference or self.max_kl is not None):
            raise UserError("evaluate.reference and evaluate.max_kl need a text to score. Set evaluate.path.")
        if self.seq_len == 1:
            raise UserError("evaluate.seq_len must be 2 or more, so that there is a token to predict.")


@dataclass(frozen=True)
class Evaluate(Stage):
    """Scores the model as it will be served against its float source. Idle without a text."""

    options: Evaluation

    @property
    def idle(self) -> bool:
        return self.options.path is None

    def run(self, store: Store, ctx: Context) -> None:
        options = self.options
        model, scored = whole_model_of(store), with_fused_scales(store)
        reference, recorded = self._reference(store, ctx)
        if (kv := KV.get(store)) and kv.per_rank:
            ctx.warn("Each KV head is scored with its own scale. For the ranks' scales, evaluate the finished files.")
        sizes = [
            (each.layers, each.hidden, each.vocab) for each in (model.table.sizes, model_of(reference).table.sizes)
        ]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"{model_of(reference).folder} has other sizes than the model. Set evaluate.reference to its source."
            )
        data = Data(
            options.path, options.column, options.samples, options.seq_len, False, options.separator, split="test"
        )
        samples = data.plan(model_of(reference), ctx, "evaluate")
        loaded = store.copy()

        def measure() -> dict[str, Any]:
            unchecked = []
            if reference == loaded and not ctx.session.report.checkpoints:
                unchecked.append("The model is scored against itself. Name its source in evaluate.reference.")
            for path, digest in recorded.items():
                if ctx.session.inputs.digest(path) != digest:
                    raise UserError(f"{path} has changed since the model was made from it. Set evaluate.reference.")
            calibration = SAMPLES.get(loaded)  # a Hub dataset is known by its samples alone
            used = calibration.digest() if calibration and calibration.ids in upstream(scored.values()) else None
            if used and calibration and (share := samples.overlap_with(calibration)):
                ctx.warn(
                    f"{share:.0%} of the scored windows overlap the calibration samples, which flatters the score."
                )
            with ctx.cached_result("evaluations", samples.digest(), used) as cached:
                if not (part := cached.get("metrics")):
                    from stages.passes.scoring import score

                    part = cached.put(
                        "metrics", {}, [score(scored, reference, samples, ctx), unequal_scale_warnings(loaded)]
                    )
            metrics, warnings = part.notes
            unscored = [*(DEPARTURES.get(loaded) or []), *ctx.session.report.unscored]
            doubts = unchecked + overflow(metrics["peak_activation"], model)
            if unscored:
                doubts.append(f"The score leaves out the {listed(dict.fromkeys(unscored), 'and')} of the rank files.")
            for warning in (*doubts, *warnings):
                ctx.warn(warning)
            if options.max_kl is not None:
                failures = ctx.session.report.failures
                failures += [f"evaluate.max_kl cannot vouch for this output. {doubt}" for doubt in doubts]
                if not metrics["kl"] <= options.max_kl:
                    failures.append(
                        f"The KL divergence is {metrics['kl']:.4g}, above evaluate.max_kl={options.max_kl}."
                    )
            return dict(metrics)

        head = 12 * model.vocab * model.table.sizes.hidden + (1 << 28)
        needs = footprint(ctx, model, samples, per_token=8 * model.table.sizes.hidden, layers=2, extra=head)
        ctx.report(
            Work(
                "evaluate",
                measure,
                samples.ids,
                *scored.values(),
                *reference.values(),
                key=lambda: ctx.outline(data),
                **needs,
            )
        )

    def _reference(self, store: Store, ctx: Context) -> tuple[Store, dict[Path, str]]:
        """The one that is named, or else the nearest float ancestor, with the digests that its files once had."""
        source = SOURCE.require(store)
        recorded: dict[Path, str] = {}
        if self.options.reference:
            named = _with_same_code(Checkpoint(self.options.reference), source)
            return named.open(ctx, "auto", "evaluate.reference"), recorded
        for _ in range(ANCESTORS):
            model = model_of(source)
            is_float = "quantization_config" not in model.config and not KV.get(source) and not is_quantized(source)
            manifest = Manifest.find(model.folder) if not is_float or source == store else None
            if is_float and not manifest:  # a float output that is scored as it is has an ancestor too
                return source, recorded
            if not manifest or not isinstance(manifest.config.get("model"), dict):
                break
            known = len(ctx.inputs)
            source = _with_same_code(Checkpoint.recorded(manifest), source).open(ctx, "auto", "evaluate.reference")
            recorded |= _recorded_digests(manifest, ctx.inputs[known:])
        raise UserError(
            "The model is quantized and does not record its source. Name the float model in evaluate.reference."
        )


def _with_same_code(checkpoint: Checkpoint, store: Store) -> Checkpoint:
    """A family that a user declared is not found by its model_type, and neither is remote code."""
    model = model_of(store)
    family = model.declaration.architecture if model.declaration else None
    own = None if type(family).__module__.startswith("stages.") else family
    return replace(checkpoint, architecture=own, trust_remote_code=model.trust_remote_code)


def _recorded_digests(manifest: Manifest, paths: Sequence[Path]) -> dict[Path, str]:
    """Of the weights and the configs. The model may have moved, so they are found by name."""
    records = [each for each in manifest.inputs if each.stage == "load"]
    names = Counter(Path(each.path).name for each in records)
    digests = {each.path: each.digest for each in records}
    digests |= {Path(each.path).name: each.digest for each in records if names[Path(each.path).name] == 1}
    found = {
        path: digests.get(str(path)) or digests.get(path.name)
        for path in paths
        if matches(path.name, (*WEIGHTS, "*config.json"))
    }
    return {path: digest for path, digest in found.items() if digest}
