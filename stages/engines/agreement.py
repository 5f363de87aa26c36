"""Whether an engine computes from a checkpoint what we do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.store import Store
from stages.data.demo_text import TEXT
from stages.models.fused_scales import with_fused_scales
from stages.models.kv_scales import KV
from stages.models.model import model_of
from stages.runtime.runner import Runner
from stages.runtime.stream import MemoryBudget

TOKENS, TOP = 96, 10
SLACK = 4  # an engine rounds more of its steps than we do, and elsewhere


@dataclass(frozen=True)
class Agreement:
    """Both are mean distances between log-probabilities, over the engine's likeliest tokens at each position."""

    distance: float  # of the engine from us
    allowed: float  # from how far our own move when we compute in the engine's dtype

    @property
    def holds(self) -> bool:
        return self.distance <= self.allowed


def question_about(store: Store, folder: Path, tp: int) -> dict[str, Any]:
    model, sizes = model_of(store), model_of(store).table.sizes
    has_tokenizer = any(name.startswith("tokenizer") for name in model.companions)
    tokens = model.tokenizer()(TEXT)["input_ids"] if has_tokenizer else [7 * index + 3 for index in range(TOKENS)]
    return {
        "folder": str(folder.absolute()),
        "tokens": [token % model.vocab for token in tokens[: min(TOKENS, model.positions - 1)]],
        "top": TOP,
        "tp": tp,
        "has_kv_scales": KV.get(store) is not None,
        "has_tokenizer": has_tokenizer,
        "trust_remote_code": model.trust_remote_code,
        "kv_cache_bytes": max(1 << 26, 4096 * sizes.layers * sizes.hidden),  # 1,024 tokens without grouped queries
    }


def agreement(store: Store, question: Mapping[str, Any], answer: Mapping[str, Any]) -> Agreement:
    ids, scored = torch.tensor([question["tokens"]]), with_fused_scales(store)
    exact, coarse = (
        _log_probabilities(scored, ids, dtype) for dtype in (torch.float32, getattr(torch, answer["dtype"]))
    )
    places = [(position, token) for position, row in enumerate(answer["rows"]) for token, _ in row]
    index, theirs = tuple(torch.tensor(places).T), torch.tensor([value for row in answer["rows"] for _, value in row])
    noise = float((coarse[index] - exact[index]).abs().mean())
    return Agreement(float((theirs - exact[index]).abs().mean()), SLACK * noise + 1e-4)


def _log_probabilities(store: Store, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With the products, each layer's output and the logits in `dtype`."""
    runner = Runner(store, MemoryBudget(float("inf"), None, torch.device("cpu")), dtype)
    inputs = runner.embed({0: ids})
    for layer in runner.layers():
        inputs.hidden[0] = layer.advance(inputs, 0).to(dtype).float()
    return runner.logits(runner.head_inputs(inputs, 0).to(dtype).float()).to(dtype).float().log_softmax(-1)
