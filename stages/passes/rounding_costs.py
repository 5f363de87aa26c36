"""The KL divergence that each encoding of a weight is expected to cause."""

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
    """Summed over some weights. A sample of their rows is rounded, each drawn as often as it matters."""
    totals = torch.zeros(len(encodings), dtype=torch.float64)
    alike = defaultdict(list)
    for info in infos:
        alike[info.part if info.kind == "expert" else info.name].append(
            info
        )  # a layer's experts are sampled together
    for members in alike.values():
        shares = torch.cat([_row_costs(known, info, parts) for info in members]).double()
        marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * shares.sum()
        drawn, height = (
            torch.searchsorted(shares.cumsum(0), marks).clamp(max=len(shares) - 1),
            members[0].shape[0],
        )
        by_member = {
            index: drawn[drawn // height == index] % height
            for index in (drawn // height).unique().tolist()
        }
        sample = torch.cat(
            [rows_of(store[members[index].weight], rows) for index, rows in by_member.items()]
        ).float()
        columns = known.input_costs(members[0])
        errors = torch.stack(
            [_squared_errors(sample, encoding, columns) @ columns for encoding in encodings]
        )
        totals += errors.mean(1) * shares.sum() / 2
    return totals.tolist()


def _row_costs(known: Sensitivity, info: WeightInfo, parts: Collection[Part]) -> torch.Tensor:
    moments = known.output_moments(info)
    if "rows" in parts and info.kind == "linear":
        return torch.cat([column_costs(run, run.device, OWN_DAMPING) for run in moments])
    return moments.diagonal(dim1=1, dim2=2).flatten()


def _squared_errors(
    weight: torch.Tensor, encoding: Encoding, columns: torch.Tensor
) -> torch.Tensor:
    rounding = rounding_for(encoding, search=True)
    parts = rounding.parts(weight, peak_of(weight), columns / columns.max() + 1e-12)
    rounding.check([parts])
    return (
        dequantize(encoding, parts | {"codes": round_to(weight, encoding, parts)}) - weight
    ).square()
