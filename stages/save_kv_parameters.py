"""The stage that writes Aphrodite's INT8 KV parameters."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from pipeline import Context, Stage, Store, UserError
from pipeline.errors import listed
from pipeline.options import Count
from pipeline.work import Work
from stages.formats.statistics_files import SAVED_STATISTICS, Table, kv_parameters, read_kv_tables
from stages.models.model import whole_model_of
from stages.passes.statistics import Peaks
from stages.save_statistics import named_table


@dataclass(frozen=True)
class SaveKvParameters(Stage):
    """Writes a file of KV parameters for each layer and rank.

    They come from the model, or from the saved statistics that were loaded in its place.

    A file has a scale and an offset for K, and then for V. With `symmetric` it has only the two
    scales, unless `zero_offsets` puts an offset of 0 after each.
    """

    tp: Count | None = None
    symmetric: bool = False
    zero_offsets: bool = False

    def run(self, store: Store, ctx: Context) -> None:
        if self.zero_offsets and not self.symmetric:
            raise UserError(
                "kv_params.zero_offsets is for symmetric scales. "
                "Leave it out, or set kv_params.symmetric=true."
            )
        tables, layers, heads = _kv_tables(store, ctx)
        tp = self.tp or 1
        if heads % tp:
            sizes = listed(size for size in range(1, heads + 1) if heads % size == 0)
            raise UserError(
                f"parallel.tp={tp} cannot split {heads} KV heads. These files allow tp {sizes}."
            )
        if tp > 1:
            ctx.warn(
                "Every rank of Aphrodite 0.5 opens rank 0's files. "
                "For that engine, use parallel.tp=1."
            )
        if self.symmetric and not self.zero_offsets:
            ctx.warn(
                "Aphrodite 0.5 wants four values in each file. "
                "For that engine, add kv_params.zero_offsets=true."
            )

        def content(layer: int, rank: int) -> bytes:
            return kv_parameters(
                tables.result(), layer, rank, tp, self.symmetric, self.zero_offsets
            )

        for layer in range(layers):
            for rank in range(tp):
                name = f"layers.{layer}.past_kv_scale.{rank}.weight"
                ctx.save(name, Work("tabulate", partial(content, layer, rank), tables))


def _kv_tables(store: Store, ctx: Context) -> tuple[Work[list[Table]], int, int]:
    """The work that gives the keys' and the values' tables, and the counts of layers and heads."""
    if folder := SAVED_STATISTICS.get(store):
        saved = read_kv_tables(folder)
        key_maxima = list(saved[0]["max"].values())  # for each layer: [KV heads, head size]
        return Work("tabulate", lambda: saved), len(key_maxima), len(key_maxima[0])

    model = whole_model_of(store)
    observed = Peaks(attention=True).plan(store, ctx)

    def tabulate() -> list[Table]:
        return [named_table(kind, model, observed.result()) for kind in ("key", "value")]

    return Work("tabulate", tabulate, observed), model.spec.layers, model.spec.kv_heads
