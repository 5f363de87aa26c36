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

SIMULATION_TOLERANCE = 0.02  # for the median token's relative error
TRIAL_LENGTH = 48  # tokens in each sample that both models run


@dataclass
class Comparison:
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # The relative error of what each layer adds to the residual stream, against the source's.
    layer_error: list[float] = field(default_factory=list)


def compare(store: Store, source: Store, solved: bool, simulation: Simulation | None) -> Comparison:
    """Compares a checkpoint's config, weights and layers with its source's.

    Each weight must be a rounding of the source's, and a simulation must agree with transformers.
    A simulation runs rank files as their engine would, by their own config.json.

    `solved` says that a solver chose the weights, which may then lie further from the source's.
    """
    result = Comparison()
    model = model_of(store)
    source_model = model_of(source)
    if model.table.shapes != source_model.table.shapes:
        result.problems.append(
            "The two models have different tensors or shapes. Is this the checkpoint's source?"
        )
        return result
    if model.source_config:
        result.problems += _config_problems(model, source_model)
    readers: dict[WeightInfo, list[WeightInfo]] = {}
    try:
        readers = _run_side_by_side(store, source, simulation, result)
    except CannotRun:
        result.remarks.append(
            "quantkiln cannot run this model a layer at a time. Only the weights were compared."
        )
    result.problems = [*weight_problems(store, source, readers, solved), *result.problems]
    return result


def _config_problems(model: Model, source: Model) -> list[str]:
    """The differences between two configs.

    They are in a declaration's terms if those show any, and else in transformers', with its
    defaults filled in.
    """
    if model.declaration and source.declaration:
        problems = setting_problems(asdict(model.spec), asdict(source.spec))
        if problems:
            return problems
    return setting_problems(model.live_config().to_dict(), source.live_config().to_dict())


def _run_side_by_side(
    store: Store, source: Store, simulation: Simulation | None, result: Comparison
) -> dict[WeightInfo, list[WeightInfo]]:
    """Runs each layer of both models on the source's inputs, and adds what it finds to `result`.

    Returns the norms that could have been smoothed, with their readers.
    """
    # transformers runs both with the source's config, and a simulation follows the checkpoint's. If
    # that misdescribes the model, the two then disagree.
    checkpoint = Store(with_fused_scales(store))
    model = model_of(source)
    MODEL.set(checkpoint, model)
    budget = MemoryBudget(float("inf"), None, torch.device("cpu"))
    exact = Runner(source, budget)
    rounded = Runner(checkpoint, budget)
    ids = _trial_ids(model, simulation)
    inputs = exact.embed({0: ids})
    readers: dict[WeightInfo, list[WeightInfo]] = {}

    def check(what: str, computed: torch.Tensor, expected: torch.Tensor) -> None:
        error = _typical_error(computed, expected)
        if not error <= SIMULATION_TOLERANCE:  # which NaN fails too
            result.problems.append(
                f"Run rank by rank, {what} is off by {error:.0%}. "
                "Check config.json and export's options."
            )

    def added_by(layer: Layer) -> torch.Tensor:
        return first_of(layer.run(inputs, 0)) - inputs.hidden[0]

    if simulation:
        check("the embedding", simulation.embed(ids), rounded.embed({0: ids}).hidden[0])
    for exact_layer, layer in zip(exact.layers(), rounded.layers(), strict=True):
        with exact.trying():
            readers |= norm_readers(exact_layer, exact.probe)
            hidden = inputs.hidden[0]
            added = added_by(layer)
        if simulation:
            _leave_activations_float(layer)  # as the simulation does
            simulated = simulation.layer(layer.index, hidden) - hidden
            check(f"layer {layer.index}", simulated, added_by(layer))
        exactly_added = exact_layer.advance(inputs, 0) - hidden
        result.layer_error.append(_typical_error(added, exactly_added))
    if simulation:
        simulated = simulation.head(inputs.hidden[0]).flatten(0, 1)
        check("the head", simulated, rounded.logits(rounded.head_inputs(inputs, 0)))
    return readers


def _trial_ids(model: Model, simulation: Simulation | None) -> torch.Tensor:
    """Two short samples of random tokens."""
    length = min(TRIAL_LENGTH, model.positions)
    if simulation and model.spec.sliding_window:  # rank files cannot say that there is a window
        length = min(length, model.spec.sliding_window)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.vocab, (2, length), generator=generator)


def _leave_activations_float(layer: Layer) -> None:
    for info, linear in layer.weights.items():
        if linear.encoding:
            layer.weights[info] = replace(linear, encoding=replace(linear.encoding, inputs=None))


def _typical_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    """The median of the tokens' relative errors, which one routed differently does not move."""
    errors = (values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.median())
