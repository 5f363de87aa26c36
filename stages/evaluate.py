"""The evaluate stage."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import Context, Stage, Store, UserError
from pipeline.entry import Work, upstream
from pipeline.errors import listed
from pipeline.manifest import Manifest
from pipeline.options import Count, Location
from stages.data.source import Data
from stages.load import Checkpoint
from stages.models.model import model_of, whole_model_of
from stages.models.passes import footprint
from stages.models.serving import as_served, serving_warnings
from stages.numerics.quantized import Quantized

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
        model, served, (reference, recorded) = whole_model_of(store), as_served(store), self._reference(store, ctx)
        if store.facts.get("kv_per_rank"):
            ctx.warn("Each KV head is scored with its own scale. For the ranks' scales, evaluate the finished files.")
        if departures := store.facts.get("departures"):
            ctx.warn(f"The score leaves out the {listed(departures, 'and')} of the rank files.")
        sizes = [(each.layers, each.hidden, each.vocab) for each in (model.spec, model_of(reference).spec)]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"{model_of(reference).folder} has other sizes than the model. Set evaluate.reference to its source."
            )
        data = Data(
            options.path, options.column, options.samples, options.seq_len, False, options.separator, split="test"
        )
        samples = data.plan(model_of(reference), ctx, "evaluate")
        loaded = Store(store, store.facts)

        def measure() -> dict[str, Any]:
            for path, digest in recorded.items():
                if ctx.session.digest(path) != digest:
                    raise UserError(f"{path} has changed since the model was made from it. Set evaluate.reference.")
            calibration = loaded.facts.get("samples")  # a Hub dataset is known by its samples alone
            used = calibration.digest() if calibration and calibration.ids in upstream(served.values()) else None
            with ctx.shelf("evaluations", samples.digest(), used) as shelf:
                if not (part := shelf.get("metrics")):
                    from stages.models.score import score

                    part = shelf.put("metrics", {}, [score(served, reference, samples, ctx), serving_warnings(loaded)])
            metrics, warnings = part.notes
            for warning in warnings:
                ctx.warn(warning)
            if options.max_kl is not None and not metrics["kl"] <= options.max_kl:
                ctx.session.failures.append(
                    f"The KL divergence is {metrics['kl']:.4g}, above evaluate.max_kl={options.max_kl}."
                )
            return dict(metrics)

        head = 12 * model.spec.vocab * model.spec.hidden + (1 << 28)
        needs = footprint(ctx, model, samples, per_token=8 * model.spec.hidden, layers=2, extra=head)
        ctx.report(Work("evaluate", measure, samples.ids, *served.values(), *reference.values(), **needs))

    def _reference(self, store: Store, ctx: Context) -> tuple[Store, dict[Path, str]]:
        """The one that is named, or else the nearest float ancestor, with the digests that its files once had."""
        source: Store = store.fact("source", "load")
        recorded: dict[Path, str] = {}
        if self.options.reference:
            named = Checkpoint(self.options.reference, architecture=_declared_family(source))
            return named.open(ctx, "auto", "evaluate.reference"), recorded
        for _ in range(ANCESTORS):
            model = model_of(source)
            if (
                "quantization_config" not in model.config
                and "kv" not in source.facts
                and not any(isinstance(e, Quantized) for e in source.values())
            ):
                return source, recorded
            manifest = Manifest.find(model.folder)
            if not manifest or not isinstance(parent := manifest.config.get("model"), dict):
                break
            path = parent.get("path")
            local = path and Path(manifest.working_dir) / Path(str(path)).expanduser()
            named = Checkpoint(
                str(local) if local and local.exists() else path,
                parent.get("revision"),
                architecture=_declared_family(source),
            )
            source = named.open(ctx, "auto", "evaluate.reference")
            folder = model_of(source).folder.absolute()
            files = {folder / Path(each.path).name: each.digest for each in manifest.inputs if each.stage == "load"}
            recorded |= {path: digest for path, digest in files.items() if path in ctx.inputs}
        raise UserError(
            "The model is quantized and does not record its source. Name the float model in evaluate.reference."
        )


def _declared_family(store: Store) -> Any:
    """A family that a user declared is not found by its model_type."""
    family = model_of(store).architecture
    return None if type(family).__module__.startswith("stages.") else family
