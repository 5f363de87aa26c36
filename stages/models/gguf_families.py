"""The families that llama.cpp runs, and the tensors that a GGUF file makes of a model's weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UserError, listed
from stages.models.model import Model
from stages.models.table import StoredTensor, WeightInfo

_DENSE = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_GRANITE = {
    "logit_scale": "logits_scaling",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
}
_GPT2 = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_SILU, _UNBIASED = {"hidden_act": "silu"}, {"attention_bias": False}
_PLAIN_ROPE = ("default", "linear", "yarn")


@dataclass(frozen=True)
class GgufFamily:
    architecture: str  # llama.cpp's name
    model_types: tuple[str, ...]  # a file is read back as the first
    keys: Mapping[str, str] = field(default_factory=_DENSE.copy)  # the config's key for each of the file's
    assumed: Mapping[str, Any] = field(default_factory=_SILU.copy)  # config values that llama.cpp takes for granted
    ropes: tuple[str, ...] = _PLAIN_ROPE  # the kinds that it can be told
    pairs_adjacent: bool = False  # RoPE turns neighbouring rows of q and k together, and not the halves of a head
    norms_add_one: bool = False  # transformers multiplies by one plus the weight
    has_windows: bool = False  # llama.cpp keeps to the model's sliding window


def _like_llama(architecture: str, model_types: tuple[str, ...], keys: Mapping[str, str]) -> GgufFamily:
    return GgufFamily(
        architecture, model_types, {**_DENSE, **keys}, ropes=(*_PLAIN_ROPE, "llama3"), pairs_adjacent=True
    )


GGUF_FAMILIES = (
    _like_llama("llama", ("llama", "mistral"), {}),
    _like_llama("llama", ("mixtral",), _EXPERTS),
    _like_llama("granite", ("granite",), _GRANITE),
    _like_llama("granitemoe", ("granitemoe",), _GRANITE | _EXPERTS),
    GgufFamily("qwen2", ("qwen2",)),
    GgufFamily("qwen3", ("qwen3",), assumed=_SILU | _UNBIASED),
    GgufFamily(
        "qwen3moe",
        ("qwen3_moe",),
        _DENSE | _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
        {**_SILU, **_UNBIASED, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    GgufFamily(
        "gemma3",
        ("gemma3_text", "gemma3"),
        _DENSE | {"final_logit_softcapping": "final_logit_softcapping"},
        {**_UNBIASED, "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False},
        norms_add_one=True,
        has_windows=True,
    ),
    GgufFamily("phi3", ("phi3",), ropes=("default", "longrope")),
    GgufFamily(
        "gpt2",
        ("gpt2",),
        _GPT2,
        {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        ropes=(),
    ),
)


def gguf_family(model: Model) -> GgufFamily:
    family = next((each for each in GGUF_FAMILIES if model.model_type in each.model_types), None)
    if family is None:
        known = listed((name for each in GGUF_FAMILIES for name in each.model_types), "and", limit=20)
        raise UserError(
            f"quantkiln cannot write a {model.model_type} as GGUF. That is our limit: it writes {known}. "
            "Use another export, such as compressed_tensors."
        )
    if model.table.head is None:
        raise UserError(f"{model.folder} has no head that predicts tokens, which GGUF needs. Use another export.")
    return family


def gguf_tensors(model: Model, is_tied: bool) -> list[StoredTensor]:
    """Weights are [outputs, inputs], experts are stacked, and a tied head is left out. So is a vision tower."""
    import gguf

    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[gguf_family(model).architecture]
    names = gguf.get_tensor_name_map(number, model.table.sizes.layers)
    found: dict[str, dict[int | None, list[WeightInfo]]] = defaultdict(lambda: defaultdict(list))
    for stored in model.table.stored:
        for info in stored.weights:
            own = re.sub(r"language_model\.|(?<=experts\.)\d+\.", "", info.weight)
            name = names.get_name(own, (".weight", ".bias")) or names.get_name(stored.tensor, (".weight", ".bias"))
            if name and not (is_tied and info is model.table.head):
                found[name][info.expert].append(info)
            elif not name and info.layer is not None:
                raise UserError(f"llama.cpp has no place for {stored.tensor} in this family. Use another export.")
    return [
        StoredTensor(name, tuple(map(tuple, groups.values())), experts=None if None in groups else "stacked")
        for name, groups in found.items()
    ]


def role_of(stored: StoredTensor) -> str:
    """Such as attn_v or token_embd."""
    return stored.tensor.split(".")[-2].removesuffix("_exps")


def can_be_quantized(stored: StoredTensor) -> bool:
    """llama.cpp wants all others as float32."""
    return len(stored.first.shape) == 2 and role_of(stored) not in ("ffn_gate_inp", "position_embd")
