"""The calibrate stage."""

from dataclasses import asdict, dataclass

from pipeline import Context, Stage, Store
from pipeline.errors import listed
from pipeline.options import Count
from stages.data.calibration import Data
from stages.data.samples import SAMPLES
from stages.models.model import MODEL, published_experts, whole_model_of
from stages.models.processor import sight_of


@dataclass(frozen=True)
class Calibrate(Stage):
    """Offers samples to the stages after it.

    No data is read, and no layer run, unless one of them asks.
    """

    data: Data
    usual_seq_len: Count = 512  # where data.seq_len is null, and the model has that many positions

    def run(self, store: Store, ctx: Context) -> None:
        if not MODEL.get(store):  # what was loaded need not be a model
            return
        model = whole_model_of(store)
        # Experts that were released quantized are kept as they are, so they need no samples.
        published = published_experts(store)
        float_sets = (members for members in model.table.fused_sets if members[0] not in published)
        demand = model.demand_of(float_sets)  # from which data.samples=auto is worked out
        # `sight_of` says whether the model can take pictures. The plan draws no sample yet.
        samples = self.data.plan(model, sight_of(model, ctx), ctx, self.usual_seq_len, demand)
        SAMPLES.set(store, samples)
        if changed := self._changed_keys():
            keys = listed(changed, "and")
            warning = f"Nothing in this job is calibrated, so {keys} had no effect."
            # The warning is shown only if the job never needs the samples.
            ctx.report.unless_used.append((samples.drawn, warning))

    def _changed_keys(self) -> list[str]:
        """The keys of `data` that are not at their defaults."""
        values = asdict(self.data)
        return [f"data.{key}" for key in values if values[key] != getattr(Data, key)]
