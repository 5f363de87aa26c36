"""Compares a checkpoint with the float model that it was made from."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace

import torch

from pipeline.store import Store
from stages.models.config_differences import setting_problems
from stages.models.fused_scales import with_fused_scales
from stages.models.model import MODEL, Model, model_of
from stages.models.table import WeightInfo
from stages.passes.simulation import Simulation
from stages.passes.weight_check import weight_problems
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.layer import Layer
from stages.runtime.modules import first_of
from stages.runtime.runner import CannotRun, Runner
from stages.runtime.trace import norm_readers

SIMULATION_TOLERANCE = 0.02


@dataclass
class Comparison:
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    layer_error: list[float] = field(
        default_factory=list
    )  # of each layer's contribution, against the source's


def compare(store: Store, source: Store, solved: bool, simulation: Simulation | None) -> Comparison:
    """Each weight must be a rounding of the source's, and a simulation must agree with transformers."""
    result, models = Comparison(), (model_of(store), model_of(source))
    if models[0].table.shapes != models[1].table.shapes:
        result.problems.append(
            "The two models have different tensors or shapes. Is this the checkpoint's source?"
        )
        return result
    if models[0].source_config:
        result.problems += _config_problems(*models)
    readers: dict[WeightInfo, list[WeightInfo]] = {}
    try:
        readers = _run_side_by_side(store, source, simulation, result)
    except CannotRun:
        result.remarks.append(
            "quantkiln cannot run this model a layer at a time. Only the weights were compared."
        )
    result.problems[:0] = weight_problems(store, source, readers, solved)
    return result


def _config_problems(model: Model, source: Model) -> list[str]:
    """In a declaration's terms if those show a difference, and else in transformers', with its defaults filled in."""
    is_declared = model.declaration and source.declaration
    declared = setting_problems(asdict(model.spec), asdict(source.spec)) if is_declared else []
    return declared or setting_problems(*(each.live_config().to_dict() for each in (model, source)))


def _run_side_by_side(
    store: Store, source: Store, simulation: Simulation | None, result: Comparison
) -> dict[WeightInfo, list[WeightInfo]]:
    """Gives every layer the source's inputs. Returns the norms that could have been smoothed, with their readers."""
    # transformers runs both with the source's config, so a config.json that misdescribes the model is caught.
    MODEL.set(own := Store(with_fused_scales(store)), model := model_of(source))
    budget = MemoryBudget(float("inf"), None, torch.device("cpu"))
    exact, rounded = Runner(source, budget), Runner(own, budget)
    window = model.spec.sliding_window if simulation else None  # rank files cannot say it
    shape = (2, min(48, model.positions, window or 48))
    ids = torch.randint(model.vocab, shape, generator=torch.Generator().manual_seed(0))
    inputs, readers = exact.embed({0: ids}), dict[WeightInfo, list[WeightInfo]]()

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
            for info, linear in layer.weights.items():
                layer.weights[info] = replace(
                    linear, encoding=linear.encoding and replace(linear.encoding, inputs=None)
                )
            check(
                f"layer {layer.index}",
                simulation.layer(layer.index, hidden) - hidden,
                added_by(layer),
            )
        result.layer_error.append(_typical_error(added, exact_layer.advance(inputs, 0) - hidden))
    if simulation:
        check(
            "the head",
            simulation.head(inputs.hidden[0]).flatten(0, 1),
            rounded.logits(rounded.head_inputs(inputs, 0)),
        )
    return readers


def _typical_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, which a token that is routed differently does not move."""
    return float(
        ((values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median()
    )
