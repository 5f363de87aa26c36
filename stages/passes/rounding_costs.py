"""The KL divergence that each encoding of a weight is expected to cause.

With E the rounding error, it is the sum of r[i] c[j] E[i, j]^2 / 2 over rows i and columns j. The
costs r of the rows come from the `Sensitivity`'s G, and the costs c of the columns from its H.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from pipeline.store import Store
from stages.models.table import WeightInfo
from stages.numerics.block_rounding import rounding_for
from stages.numerics.efforts import Part
from stages.numerics.grids import Encoding
from stages.numerics.hessian import column_costs
from stages.numerics.quantized import dequantize
from stages.numerics.rounding import peak_of, round_to
from stages.numerics.row_stages import OWN_DAMPING
from stages.passes.sensitivity import Sensitivity
from stages.runtime.lazy_weight import rows_of

SAMPLED_ROWS = 32


def rounding_costs(
    store: Store,
    known: Sensitivity,
    infos: Sequence[WeightInfo],
    encodings: Sequence[Encoding],
    parts: Collection[Part],
) -> list[float]:
    """The expected KL of each encoding, summed over some weights.

    Only a sample of their rows is rounded. Rows are drawn in proportion to their costs, so their
    mean error times the sum of all rows' costs estimates the whole. `parts` are the solver's
    options.
    """
    alike = defaultdict(list)
    for info in infos:
        key = info.part if info.kind == "expert" else info.name  # experts are sampled together
        alike[key].append(info)

    totals = torch.zeros(len(encodings), dtype=torch.float64)
    for members in alike.values():
        row_costs = torch.cat([_row_costs(known, info, parts) for info in members]).double()
        sample = _sampled_rows(store, members, row_costs)
        columns = known.input_costs(members[0])
        errors = [_squared_errors(sample, encoding, columns) @ columns for encoding in encodings]
        totals += torch.stack(errors).mean(1) * row_costs.sum() / 2
    return totals.tolist()


def _sampled_rows(
    store: Store, members: Sequence[WeightInfo], row_costs: torch.Tensor
) -> torch.Tensor:
    """Draws [SAMPLED_ROWS, inputs] from the members' rows, at even steps of their summed costs."""
    marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * row_costs.sum()
    drawn = torch.searchsorted(row_costs.cumsum(0), marks).clamp(max=len(row_costs) - 1)
    height = members[0].shape[0]
    owners = drawn // height
    pieces = []
    for owner in owners.unique().tolist():
        rows = drawn[owners == owner] % height
        pieces.append(rows_of(store[members[owner].weight], rows))
    return torch.cat(pieces).float()


def _row_costs(known: Sensitivity, info: WeightInfo, parts: Collection[Part]) -> torch.Tensor:
    """How much an error in each of a weight's rows matters: [outputs]."""
    moments = known.output_moments(info)
    # With this option, the solver makes up for a row's error in later rows.
    if "rows" in parts and info.kind == "linear":
        return torch.cat([column_costs(run, run.device, OWN_DAMPING) for run in moments])
    return moments.diagonal(dim1=1, dim2=2).flatten()


def _squared_errors(
    weight: torch.Tensor, encoding: Encoding, columns: torch.Tensor
) -> torch.Tensor:
    """Each value's squared rounding error, with scales that are searched by the columns' costs."""
    rounding = rounding_for(encoding, search=True)
    importance = columns / columns.max() + 1e-12
    parts = rounding.parts(weight, peak_of(weight), importance)
    rounding.check([parts])
    codes = round_to(weight, encoding, parts)
    rounded = dequantize(encoding, parts | {"codes": codes})
    return (rounded - weight).square()
