"""Whether an engine computes from a checkpoint what we do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.store import Store
from stages.data.shipped import some_prose
from stages.models.fused_scales import with_fused_scales
from stages.models.kv_scales import KV
from stages.models.model import model_of
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.layer_inputs import mapped
from stages.runtime.runner import Runner
from stages.sources.companions import tokenizer_files

TOKENS, TOP = 96, 10
SLACK = 4  # an engine rounds more of its steps than we do, and elsewhere


@dataclass(frozen=True)
class Agreement:
    """Both are distances between the log-probabilities of the engine's likeliest tokens.

    Each is the median over positions, which a token that rounding sends to another expert does not move.
    """

    distance: float  # of the engine from us
    allowed: float  # from how far our own move when we compute in the engine's dtype

    @property
    def holds(self) -> bool:
        return self.distance <= self.allowed


def question_about(store: Store, folder: Path, tp: int) -> dict[str, Any]:
    model, sizes = model_of(store), model_of(store).table.sizes
    has_tokenizer = bool(tokenizer_files(model.companions))
    tokens = (
        model.tokenizer()(some_prose())["input_ids"]
        if has_tokenizer
        else [7 * index + 3 for index in range(TOKENS)]
    )
    return {
        "folder": str(folder.absolute()),
        "tokens": [token % model.vocab for token in tokens[: min(TOKENS, model.positions - 1)]],
        "top": TOP,
        "tp": tp,
        "has_kv_scales": KV.get(store) is not None,
        "has_tokenizer": has_tokenizer,
        "trust_remote_code": model.trust_remote_code,
        "kv_cache_bytes": max(
            1 << 26, 4096 * sizes.layers * sizes.hidden
        ),  # 1,024 tokens without grouped queries
    }


def agreement(store: Store, answer: Mapping[str, Any]) -> Agreement:
    """The answer has the "tokens", the engine's "dtype", and its "rows" from the position "first" on."""
    ids, scored = torch.tensor([answer["tokens"]]), with_fused_scales(store)
    exact, coarse = (
        log_probabilities(scored, ids, dtype)
        for dtype in (torch.float32, getattr(torch, answer["dtype"]))
    )
    exact, coarse = exact[answer.get("first", 0) :], coarse[answer.get("first", 0) :]
    rows = {
        at: [*map(torch.tensor, zip(*row, strict=True))]
        for at, row in enumerate(answer["rows"])
        if row
    }
    distances = [(theirs - exact[at, tokens]).abs().mean() for at, (tokens, theirs) in rows.items()]
    noises = [
        (coarse[at, tokens] - exact[at, tokens]).abs().mean() for at, (tokens, _) in rows.items()
    ]
    distance, noise = (float(torch.stack(each).median()) for each in (distances, noises))
    return Agreement(distance, SLACK * noise + 1e-4)


def log_probabilities(store: Store, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With the products, and all that goes into or comes out of a module, in `dtype`."""

    def rounded(value: Any) -> Any:
        return (
            value.to(dtype).to(value.dtype)
            if isinstance(value, torch.Tensor) and value.is_floating_point()
            else value
        )

    def coarsely(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        positional, named = mapped((positional, named), rounded)
        return mapped(((forward(*positional, **named),), {}), rounded)[0][0]

    runner = Runner(store, MemoryBudget(float("inf"), None, torch.device("cpu")), dtype)
    inputs = runner.embed({0: ids})
    for layer in runner.layers():
        everywhere = {name: coarsely for name, _ in layer.module.named_modules()}
        inputs.advance(layer.index, 0, layer.run(inputs, 0, everywhere))
    logits: torch.Tensor = rounded(runner.logits(rounded(runner.head_inputs(inputs, 0))))
    return logits.log_softmax(-1)
