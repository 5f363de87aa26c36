"""A tiny random model of any type that transformers has, made by shrinking the type's default
config.

Only transformers takes part, so what it computes from these folders is independent of quantkiln.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

VOCAB, LAYERS, MOST_PARAMETERS = 320, 4, 20_000_000

_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_blocks",
]
# Each size, under the names that configs give it.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "mamba_d_ssm max_position_embeddings n_positions max_seq_len max_target_positions "
    "context_length",
    128: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_dim embedding_size "
    "word_embed_proj_dim lru_width "
    "attention_hidden_size intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size "
    "decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size d_inner "
    "projector_input_dim "
    "projector_output_dim vision_output_dim out_hidden_size projection_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank global_head_dim",
    32: "head_dim d_head kv_channels v_head_dim kv_lora_rank linear_key_head_dim "
    "linear_value_head_dim index_head_dim "
    "hidden_size_per_layer_input sliding_window attention_chunk_size attention_window_size "
    "mamba_head_dim "
    "mamba_d_head attention_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size state_size "
    "mamba_d_state "
    "ssm_state_size index_topk",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "index_n_heads",
    2: "num_key_value_heads kv_n_heads num_kv_heads linear_num_key_heads num_experts_per_tok "
    "moe_top_k moe_topk moe_k "
    "top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "n_shared_experts",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(
    _DEPTHS, LAYERS
)
_REQUIRED = (  # some configs give these no default
    "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts "
    "num_experts top_k_experts "
    "moe_intermediate_size"
)
_LATENT = {"num_key_value_heads": 4, "head_dim": 16, "qk_head_dim": 32}
_INDEXER = {
    "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}  # fmt: skip
_OWN: dict[str, dict[str, Any]] = {  # what shrinking alone does not give, or leaves untried
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0}},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "qwen4_exp_text": _INDEXER,
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
}


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    depth = next((settings[name] for name in _DEPTHS if type(settings.get(name)) is int), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":  # numbered by the full model's layers
            continue
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = _shrunk(value)
        elif name in _SMALL and (
            value > 0 if type(value) is int else value is None and name in _REQUIRED.split()
        ):
            small[name] = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            small[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCAB - 1
        elif (
            isinstance(value, list) and len(value) == depth
        ):  # one entry for each layer: keep every kind of layer
            kinds = [
                _SMALL.get(name, kind)
                for index, kind in enumerate(value)
                if kind not in value[:index]
            ]
            small[name] = (kinds * LAYERS)[:LAYERS]
        else:
            small[name] = value
    if "kv_lora_rank" in settings:
        small |= {name: size for name, size in _LATENT.items() if name in settings}
    return small


def tiny_config(model_type: str, **changes: Any) -> transformers.PreTrainedConfig:
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind().to_dict())
    for name, value in (_OWN.get(model_type, {}) | changes).items():
        settings[name] = settings[name] | value if isinstance(settings.get(name), dict) else value
    return kind.from_dict(settings | ({"is_decoder": True} if "is_decoder" in settings else {}))


def auto_class(config: transformers.PreTrainedConfig) -> Any:
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def build_tiny(folder: Path, model_type: str, **changes: Any) -> Path:
    """Matrices keep the size of their inputs, so that every module matters to the logits."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        count = sum(each.numel() for each in auto_class(config).from_config(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config).from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and min(parameter.shape[-2:]) > 1 and "A_log" not in name:
                parameter.normal_(0, 0.05)
            elif "norm" in name.lower() or name.endswith("bias"):
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
