"""GPT-2."""

from collections.abc import Mapping
from typing import Any

from stages.models.architecture import Architecture, Stored
from stages.models.spec import Spec


class Gpt2(Architecture):
    model_type = "gpt2"
    served_as = "GPT2LMHeadModel"
    layers = "transformer.h"
    attention = "attn"
    ignored = ("*.attn.bias", "*.attn.masked_bias")
    outside = (
        Stored("transformer.wte", "embedding"),
        Stored("transformer.wpe", "positions"),
        Stored("transformer.ln_f", "norm"),
        Stored("lm_head", "head"),
    )
    inside = (
        Stored("ln_1", "attention_norm"),
        Stored("attn.c_attn", "q k v", transposed=True),
        Stored("attn.c_proj", "out", transposed=True),
        Stored("ln_2", "mlp_norm"),
        Stored("mlp.c_fc", "up", transposed=True),
        Stored("mlp.c_proj", "down", transposed=True),
    )

    def spec(self, config: Mapping[str, Any]) -> Spec:
        hidden, heads = config["n_embd"], config["n_head"]
        return Spec(
            hidden=hidden,
            layers=config["n_layer"],
            heads=heads,
            kv_heads=heads,
            head_size=hidden // heads,
            ffn=config.get("n_inner") or 4 * hidden,
            vocab=config["vocab_size"],
            positions=config.get("n_positions", 1024),
            activation=str(config.get("activation_function", "gelu_new")),
            gated=False,
            norm="layer",
            norm_eps=config.get("layer_norm_epsilon", 1e-5),
            biased=("attention_norm", "q", "k", "v", "out", "mlp_norm", "up", "down", "norm"),
            tied=bool(config.get("tie_word_embeddings", True)),
            attention_scale=None if config.get("scale_attn_weights", True) else 1.0,
            oddities=tuple(key for key in ["scale_attn_by_inverse_layer_idx"] if config.get(key)),
        )
