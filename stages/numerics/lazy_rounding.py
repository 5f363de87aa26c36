"""Plain rounding of lazy weights. Scales and codes are separate entries, so that either can be had alone."""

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
    """The members of a fused set. A scale that is one per tensor is one for the set.

    `device` tells where to compute. The results are on the CPU.
    `costs` [K] weigh each column's squared error, in an encoding whose scales depend on no other member.
    """
    encoding = rounding.encoding
    shared: dict[str, Entry] = {}
    peaks = []
    if encoding.block == (0, 0) or encoding.precision == "e4m3":
        peaks = [
            largest([member.map(peak_of, shape=(), dtype=torch.float32) for member in members])
        ]
        if encoding.precision == "e4m3":
            shared["global_scale"] = peaks[0].map(
                lambda peak: global_scale(encoding, peak), shape=(1,)
            )
        else:
            shared["scales"] = peaks[0].map(
                lambda peak: rounding.fit(peak.reshape(1, 1))[0], shape=(1, 1)
            )

    def there(
        compute: Callable[..., torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        *inputs: Entry,
    ) -> Entry:
        if device is None:
            return Entry(shape, dtype, compute, *inputs)

        def on_device(place: torch.device, *values: torch.Tensor) -> torch.Tensor:
            with in_turn(place):
                return compute(*(value.to(place) for value in values)).cpu()

        return Entry(shape, dtype, on_device, device, *inputs)

    def fit_by_costs(weight: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        return rounding.fit(weight, importance=importance)

    def one(weight: Entry) -> Quantized:
        layout, names = encoding.layout(weight.shape), encoding.parameters
        shape = (len(names), *layout["scales"][0])
        if costs:
            fitted = there(fit_by_costs, shape, torch.float32, weight, costs)
        else:
            fitted = there(rounding.fit, shape, torch.float32, weight, *peaks)
        parts = {
            name: _item(fitted, index).to(layout[name][1]) for index, name in enumerate(names)
        } | shared

        def nearest(values: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
            return round_to(values, encoding, dict(zip(parts, others, strict=True)))

        codes = there(nearest, weight.shape, encoding.grid.code_dtype, weight, *parts.values())
        return Quantized(encoding, {"codes": codes, **parts})

    return [one(member) for member in members]


def _item(stacked: Entry, index: int) -> Entry:
    return stacked.map(lambda value: value[index], shape=stacked.shape[1:])
