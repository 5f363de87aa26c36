"""Compares a checkpoint with the float model that it was made from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

import torch

from pipeline.entry import Entry
from pipeline.store import Store
from stages.formats.trtllm.engine import Engine, Unmodelled
from stages.models.model import model_of
from stages.models.runner import Runner
from stages.models.serving import as_served
from stages.models.spec import NORM_READERS, Module
from stages.models.stream import Room
from stages.numerics.grids import FP4, FP8, spread
from stages.numerics.quantized import Quantized

BANDS = 16  # a weight is judged in this many bands of rows, and of columns, so that one rank's share stands out
SOLVER_SLACK = 0.7  # a solver moves weights on purpose; a misplaced one is off by 1.4 of its size
ENGINE_TOLERANCE = 0.02
_NORM_OF = {role: norm for norm, roles in NORM_READERS.items() for role in roles}


@dataclass
class Comparison:
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    layer_error: list[float] = field(default_factory=list)  # of each layer's contribution, against the source's


def compare(store: Store, source: Store, solved: bool) -> Comparison:
    """Each weight must be a rounding of the source's, and rank files must compute what transformers does with them."""
    result, spec = Comparison(), model_of(source).spec
    if model_of(store).spec.tensors != spec.tensors:
        result.problems.append("The two models have different tensors or shapes. Is this the checkpoint's source?")
        return result
    if model_of(store).source_config:
        own_spec = asdict(model_of(store).spec) | {"tied": spec.tied}  # quantizing the head unties it
        result.problems += [
            f"Its config gives the model's {name} as {own_spec[name]}, and the source's as {value}."
            for name, value in asdict(spec).items()
            if own_spec[name] != value
        ]
    result.problems += _weight_problems(store, source, solved)
    engine = None
    if "rank_files" in store.facts:
        try:
            engine = Engine(store.facts["rank_files"].files)
        except Unmodelled as error:
            result.remarks.append(f"{error} Only the weights were compared.")
    # transformers runs both with the source's config, so a config.json that misdescribes the model is caught.
    own = Store(as_served(store), {"model": model_of(source)})
    room = Room(float("inf"), None, torch.device("cpu"))
    runners = Runner(source, room), Runner(own, room)
    length = min(48, spec.positions, spec.sliding_window or 48)
    ids = torch.randint(spec.vocab, (2, length), generator=torch.Generator().manual_seed(0))
    hidden, embedded = (runner.embed({0: ids})[0] for runner in runners)

    def check(what: str, computed: torch.Tensor, expected: torch.Tensor) -> None:
        if not (error := _typical_error(computed, expected)) <= ENGINE_TOLERANCE:
            result.problems.append(
                f"Run rank by rank, {what} is off by {error:.0%}. Check config.json and export's options."
            )

    if engine:
        check("the embedding", engine.embed(ids), embedded)
    for exact, served in zip(*(runner.layers() for runner in runners), strict=True):
        following = exact(hidden)
        result.layer_error.append(_typical_error(served(hidden) - hidden, following - hidden))
        if engine:
            served.weights = {
                m: replace(w, encoding=w.encoding and replace(w.encoding, inputs=None))
                for m, w in served.weights.items()
            }
            check(f"layer {exact.index}", engine.layer(exact.index, hidden) - hidden, served(hidden) - hidden)
        hidden = following
    if engine:
        logits = runners[1].head()(runners[1].final_norm()(hidden)) / spec.logits_divisor
        check("the head", engine.head(hidden), logits)
    return result


def _typical_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, which a token that is routed differently does not move."""
    return float(((values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median())


def _weight_problems(store: Store, source: Store, solved: bool) -> Iterator[str]:
    spec, resolution = model_of(source).spec, torch.finfo(model_of(store).dtype).eps
    factors: dict[Module, torch.Tensor] = {}
    for module in spec.modules:
        if module.role in _NORM_OF.values():  # smoothing moves powers of two from a norm into the layers after it
            ratio = source[module.weight].read().float() / store[module.weight].read().float()
            factors[module] = ratio.abs().nan_to_num(1, 1).clamp(min=2**-30).log2().round().exp2()
        for name in spec.tensors_of(module):
            scale = 1 / factors[module] if module in factors else torch.ones(())
            if module.role in _NORM_OF and name == module.weight:
                scale = factors[Module(_NORM_OF[module.role], module.layer)]
            if not _is_rounding(store[name], source[name], scale, resolution, solved):
                yield f"{name} is not the source's tensor, rounded."


def _is_rounding(entry: Entry, source: Entry, scale: torch.Tensor, resolution: float, solved: bool) -> bool:
    if not isinstance(entry, Quantized):
        rows = max(1, (1 << 22) // (entry.shape[-1] if len(entry.shape) > 1 else 1))
        spans = [(first, min(rows, entry.shape[0] - first)) for first in range(0, entry.shape[0], rows)]
        return all(
            torch.allclose(
                entry.narrow(0, *span).read().float(), source.narrow(0, *span).read().float() * scale, resolution, 1e-6
            )
            for span in spans
        )
    wanted = source.read().float() * scale
    relative = SOLVER_SLACK if solved else {FP8: 0.07, FP4: 0.25}.get(entry.encoding.grid, 0.02)
    excess = (entry.read() - wanted).square_() - (wanted * relative).square_() - _half_steps(entry).square()
    bands = [band.sum() for axis in (0, 1) for band in excess.chunk(BANDS, axis)]
    return bool(torch.stack(bands).max() <= 0)


def _half_steps(weight: Quantized) -> torch.Tensor:
    parts: Mapping[str, Entry] = weight.parts
    steps = parts["scales"].read() * (parts["global_scale"].read() if "global_scale" in parts else 1) / 2
    return (
        steps[:, parts["g_idx"].read().long()]
        if "g_idx" in parts
        else spread(steps, weight.encoding.block, weight.shape)
    )
