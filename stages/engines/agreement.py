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

TOKENS = 96  # in the text that an engine is asked about
TOP = 10  # the likeliest tokens that it gives at each position
SLACK = 4  # an engine rounds more of its steps than we do, and elsewhere
_TOLERANCE = 1e-4  # allowed even where the engine's dtype adds no noise
_LEAST_KV_BYTES = 1 << 26


@dataclass(frozen=True)
class Agreement:
    """How far an engine is from us, and how far it may be.

    A distance is the mean absolute difference between two sets of log-probabilities of the engine's
    likeliest tokens. Its median over the positions is taken, which does not move if rounding sends
    a token to another expert.
    """

    distance: float  # between the engine's and ours in float32
    allowed: float  # about `SLACK` times that between ours in the engine's dtype and in float32

    @property
    def holds(self) -> bool:
        return self.distance <= self.allowed


def question_about(store: Store, folder: Path, tp: int) -> dict[str, Any]:
    """The question for vllm_question.py or mlx_question.py about the checkpoint in `folder`."""
    model = model_of(store)
    sizes = model.table.sizes
    has_tokenizer = bool(tokenizer_files(model.companions))
    if has_tokenizer:
        tokens = model.tokenizer()(some_prose())["input_ids"]
    else:
        tokens = [7 * index + 3 for index in range(TOKENS)]  # any ids will do
    length = min(TOKENS, model.positions - 1)
    kv_bytes = 4096 * sizes.layers * sizes.hidden  # 1,024 tokens of 16-bit K and V, without GQA
    return {
        "folder": str(folder.absolute()),
        "tokens": [token % model.vocab for token in tokens[:length]],
        "top": TOP,
        "tp": tp,
        "has_kv_scales": KV.get(store) is not None,
        "has_tokenizer": has_tokenizer,
        "trust_remote_code": model.trust_remote_code,
        "kv_cache_bytes": max(_LEAST_KV_BYTES, kv_bytes),
    }


def agreement(store: Store, answer: Mapping[str, Any]) -> Agreement:
    """Holds an engine's answer against what we compute from the store.

    The answer has the "tokens", the engine's "dtype", and its "rows" from the position "first" on.
    A row has pairs of a token and its log-probability.
    """
    ids = torch.tensor([answer["tokens"]])
    served = with_fused_scales(store)
    engine_dtype = getattr(torch, answer["dtype"])
    first = answer.get("first", 0)
    exact = log_probabilities(served, ids, torch.float32)[first:]  # [positions, vocabulary]
    coarse = log_probabilities(served, ids, engine_dtype)[first:]

    distances = []
    noises = []
    for position, row in enumerate(answer["rows"]):
        if not row:
            continue
        tokens = torch.tensor([token for token, _ in row])
        theirs = torch.tensor([log_probability for _, log_probability in row])
        ours = exact[position, tokens]
        distances.append((theirs - ours).abs().mean())
        noises.append((coarse[position, tokens] - ours).abs().mean())
    distance = float(torch.stack(distances).median())
    noise = float(torch.stack(noises).median())
    return Agreement(distance, allowed=SLACK * noise + _TOLERANCE)


def log_probabilities(store: Store, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The model's log-probabilities after each token, as an engine in `dtype` might give them.

    The products, and all that goes into or comes out of a module, are rounded to `dtype`.
    """

    def rounded(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(dtype).to(value.dtype)
        return value

    def coarsely(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        positional, named = mapped((positional, named), rounded)
        # `mapped` takes a call's arguments, so the output goes through it as the only one.
        outputs = (forward(*positional, **named),)
        (output,), _ = mapped((outputs, {}), rounded)
        return output

    unlimited = MemoryBudget(float("inf"), None, torch.device("cpu"))
    runner = Runner(store, unlimited, dtype)
    inputs = runner.embed({0: ids})
    for layer in runner.layers():
        everywhere = {name: coarsely for name, _ in layer.module.named_modules()}
        inputs.advance(layer.index, 0, layer.run(inputs, 0, everywhere))
    head_inputs = rounded(runner.head_inputs(inputs, 0))
    logits: torch.Tensor = rounded(runner.logits(head_inputs))
    return logits.log_softmax(-1)
