"""Plain rounding of lazy weights. Scales and codes are separate entries, each to be had alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pipeline.devices import in_turn
from pipeline.entry import Entry
from pipeline.lazy import torch
from pipeline.work import Work
from stages.numerics.quantized import Quantized, largest
from stages.numerics.rounding import Rounding, global_scale, peak_of, round_to


def rounded(
    members: Sequence[Entry],
    rounding: Rounding,
    device: Work[torch.device] | None = None,
    costs: Entry | None = None,
) -> list[Quantized]:
    """Rounds the members of a fused set. A scale that is one per tensor is one for the set.

    `device` tells where to compute. The results are on the CPU. `costs` [K] weigh each column's
    squared error, and come from an importance matrix. They must not be given with a per-tensor
    scale or NVFP4, as the fit by costs leaves out the set's peak.
    """
    encoding = rounding.encoding
    peak = None
    shared_parts: dict[str, Entry] = {}
    if encoding.block == (0, 0) or encoding.precision == "e4m3":
        peak = largest([member.map(peak_of, shape=(), dtype=torch.float32) for member in members])
        shared_parts = _shared_parts(rounding, peak)

    def fit_by_costs(weight: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        return rounding.fit(weight, importance=importance)

    def fitted_parts(weight: Entry) -> dict[str, Entry]:
        layout = encoding.layout(weight.shape)
        scale_shape, _ = layout["scales"]
        shape = (len(encoding.parameters), *scale_shape)
        if costs:
            fitted = _computed_on(device, fit_by_costs, shape, torch.float32, weight, costs)
        elif peak is not None:
            fitted = _computed_on(device, rounding.fit, shape, torch.float32, weight, peak)
        else:
            fitted = _computed_on(device, rounding.fit, shape, torch.float32, weight)
        parts = {}
        for index, name in enumerate(encoding.parameters):
            _, dtype = layout[name]
            parts[name] = _item(fitted, index).to(dtype)
        return parts

    def rounded_member(weight: Entry) -> Quantized:
        parts = fitted_parts(weight) | shared_parts

        def nearest(values: torch.Tensor, *part_values: torch.Tensor) -> torch.Tensor:
            return round_to(values, encoding, dict(zip(parts, part_values, strict=True)))

        dtype = encoding.grid.code_dtype
        codes = _computed_on(device, nearest, weight.shape, dtype, weight, *parts.values())
        return Quantized(encoding, {"codes": codes, **parts})

    return [rounded_member(member) for member in members]


def _shared_parts(rounding: Rounding, peak: Entry) -> dict[str, Entry]:
    """Returns the set's one scale, from its peak: NVFP4's global one, or a per-tensor one."""
    encoding = rounding.encoding
    if encoding.precision == "e4m3":
        return {"global_scale": peak.map(lambda value: global_scale(encoding, value), shape=(1,))}
    return {"scales": peak.map(lambda value: rounding.fit(value.reshape(1, 1))[0], shape=(1, 1))}


def _computed_on(
    device: Work[torch.device] | None,
    compute: Callable[..., torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    *inputs: Entry,
) -> Entry:
    """Returns an entry that is computed on the device, if one is given, and ends on the CPU."""
    if device is None:
        return Entry(shape, dtype, compute, *inputs)

    def on_device(place: torch.device, *values: torch.Tensor) -> torch.Tensor:
        with in_turn(place):
            return compute(*(value.to(place) for value in values)).cpu()

    return Entry(shape, dtype, on_device, device, *inputs)


def _item(stacked: Entry, index: int) -> Entry:
    return stacked.map(lambda value: value[index], shape=stacked.shape[1:])
