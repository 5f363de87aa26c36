"""Compares a checkpoint with the float model that it was made from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from pipeline.entry import Entry
from pipeline.store import Store
from stages.models.fused_scales import with_fused_scales
from stages.models.model import MODEL, Model, model_of
from stages.models.table import Row
from stages.numerics.grids import FP4, FP8, spread
from stages.numerics.quantized import Quantized
from stages.passes.simulation import Simulation
from stages.runtime.layer import Layer
from stages.runtime.modules import first_of
from stages.runtime.runner import CannotRun, Runner
from stages.runtime.stream import MemoryBudget
from stages.runtime.trace import norm_readers
from stages.sources.weights import in_row_blocks

BANDS = 16  # a weight is judged in this many bands of rows, and of columns, so that one rank's share stands out
SOLVER_SLACK = 0.7  # a solver moves weights on purpose; a misplaced one is off by 1.4 of its size
SIMULATION_TOLERANCE = 0.02
# Settings that change nothing of what a model computes. The tie shows in the tensors: quantizing the head undoes it.
_INERT = re.compile(
    r"dtype|version|_name_or_path|use_cache|(bos|eos|pad)_token_id|tie_word_embeddings|tied|initializer"
)


@dataclass
class Comparison:
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    layer_error: list[float] = field(default_factory=list)  # of each layer's contribution, against the source's


def compare(store: Store, source: Store, solved: bool, simulation: Simulation | None) -> Comparison:
    """Each weight must be a rounding of the source's, and a simulation must agree with transformers."""
    result, models = Comparison(), (model_of(store), model_of(source))
    shapes = [{row.weight: row.shape for row in model.table.rows} for model in models]
    if shapes[0] != shapes[1]:
        result.problems.append("The two models have different tensors or shapes. Is this the checkpoint's source?")
        return result
    if models[0].source_config:
        own, expected = map(_settings, models)
        result.problems += [
            f"Its config gives the model's {name} as {own.get(name)}, and the source's as {value}."
            for name, value in expected.items()
            if own.get(name) != value and not _INERT.search(name)
        ]
    readers: dict[Row, list[Row]] = {}
    try:
        readers = _run_side_by_side(store, source, simulation, result)
    except CannotRun:
        result.remarks.append("quantkiln cannot run this model a layer at a time. Only the weights were compared.")
    result.problems[:0] = _weight_problems(store, source, readers, solved)
    return result


def _settings(model: Model) -> dict[str, Any]:
    """What the config says about the model, whichever spelling and defaults it uses."""
    return asdict(model.spec) if model.declaration else dict(_flattened(model.live_config().to_dict()))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _run_side_by_side(
    store: Store, source: Store, simulation: Simulation | None, result: Comparison
) -> dict[Row, list[Row]]:
    """Gives every layer the source's inputs. Returns the norms that could have been smoothed, with their readers."""
    # transformers runs both with the source's config, so a config.json that misdescribes the model is caught.
    MODEL.set(own := Store(with_fused_scales(store)), model := model_of(source))
    budget = MemoryBudget(float("inf"), None, torch.device("cpu"))
    exact, rounded = Runner(source, budget), Runner(own, budget)
    window = model.spec.sliding_window if simulation else None  # rank files cannot say it
    shape = (2, min(48, model.positions, window or 48))
    ids = torch.randint(model.vocab, shape, generator=torch.Generator().manual_seed(0))
    inputs, readers = exact.embed({0: ids}), dict[Row, list[Row]]()

    def check(what: str, computed: torch.Tensor, expected: torch.Tensor) -> None:
        if not (error := _typical_error(computed, expected)) <= SIMULATION_TOLERANCE:
            result.problems.append(
                f"Run rank by rank, {what} is off by {error:.0%}. Check config.json and export's options."
            )

    def added_by(layer: Layer) -> torch.Tensor:
        return first_of(layer.run(inputs, 0)) - inputs.hidden[0]

    if simulation:
        check("the embedding", simulation.embed(ids), rounded.embed({0: ids}).hidden[0])
    for exact_layer, layer in zip(exact.layers(), rounded.layers(), strict=True):
        with exact.trying():
            readers |= norm_readers(exact_layer, exact.probe)
            hidden, added = inputs.hidden[0], added_by(layer)
        if simulation:  # which leaves activations float
            for row, linear in layer.weights.items():
                layer.weights[row] = replace(linear, encoding=linear.encoding and replace(linear.encoding, inputs=None))
            check(f"layer {layer.index}", simulation.layer(layer.index, hidden) - hidden, added_by(layer))
        result.layer_error.append(_typical_error(added, exact_layer.advance(inputs, 0) - hidden))
    if simulation:
        check(
            "the head", simulation.head(inputs.hidden[0]).flatten(0, 1), rounded.logits(rounded.head_inputs(inputs, 0))
        )
    return readers


def _typical_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, which a token that is routed differently does not move."""
    return float(((values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median())


def _weight_problems(store: Store, source: Store, readers: Mapping[Row, list[Row]], solved: bool) -> Iterator[str]:
    factors: dict[str, torch.Tensor] = {}
    for norm, rows in readers.items():  # smoothing moves powers of two from a norm into the layers after it
        ratio = source[norm.weight].read().float() / store[norm.weight].read().float()
        each = ratio.abs().nan_to_num(1, 1).clamp(min=2**-30).log2().round().exp2()
        factors |= {norm.weight: 1 / each, norm.bias: 1 / each} | {row.weight: each for row in rows}
    for row in model_of(source).table.rows:
        entry, factor = store[row.weight], factors.get(row.weight, torch.ones(()))
        if isinstance(entry, Quantized):
            matches = _is_rounding(entry, source[row.weight].read().float() * factor, solved)
        else:
            matches = _is_copy(entry, source[row.weight], factor)
        if not matches:
            yield f"{row.weight} is not the source's tensor, rounded."


def _is_copy(entry: Entry, source: Entry, factor: torch.Tensor) -> bool:
    if not entry.dtype.is_floating_point or not entry.nbytes:
        return torch.equal(entry.read(), source.read())
    blocks = [in_row_blocks(each) if len(each.shape) == 2 else [each] for each in (entry, source)]
    resolution = torch.finfo(entry.dtype).eps
    return all(
        torch.allclose(own.read().float(), expected.read().float() * factor, resolution, 1e-6)
        for own, expected in zip(*blocks, strict=True)
    )


def _is_rounding(weight: Quantized, wanted: torch.Tensor, solved: bool) -> bool:
    relative = SOLVER_SLACK if solved else {FP8: 0.07, FP4: 0.25}.get(weight.encoding.grid, 0.02)
    excess = (weight.read() - wanted).square_() - (wanted * relative).square_() - _half_steps(weight).square()
    bands = [band.sum() for axis in (0, 1) for band in excess.chunk(BANDS, axis)]
    return bool(torch.stack(bands).max() <= 0)


def _half_steps(weight: Quantized) -> torch.Tensor:
    parts = weight.parts
    steps = parts["scales"].read() * (parts["global_scale"].read() if "global_scale" in parts else 1) / 2
    if "g_idx" in parts:
        return steps[:, parts["g_idx"].read().long()]
    return spread(steps, weight.encoding.block, weight.shape)
