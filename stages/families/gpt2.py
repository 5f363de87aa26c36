"""GPT-2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stages.models.architecture import Architecture, Stored
from stages.models.family import Family
from stages.models.spec import Spec
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import HEADS, WIDTH, GgufLayout, Shapes
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import MlxLayout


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
        hidden = config["n_embd"]
        heads = config["n_head"]
        oddities: tuple[str, ...] = ()
        if config.get("scale_attn_by_inverse_layer_idx"):
            oddities = ("scale_attn_by_inverse_layer_idx",)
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
            oddities=oddities,
        )


class Gpt2Gguf(GgufLayout):
    architecture = "gpt2"
    model_type = "gpt2"
    inert = ("n_inner", "reorder_and_upcast_attn")
    keys = {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        WIDTH: "n_inner",
        HEADS: "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    }

    def outside(self, config: Any) -> Places:
        return {**super().outside(config), "embed_positions": "position_embd"}

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            **{f"self_attn.{part}_proj": "attn_qkv" for part in "qkv"},
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        settings = {key: getattr(config, name) for key, name in self.keys.items()}
        settings[WIDTH] = shapes["blk.0.ffn_up.bias"][0]  # n_inner may be None
        return settings

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        return {name: settings[key] for key, name in self.keys.items()}


class Gpt2Mlx(MlxLayout):
    model_type = "gpt2"
    layers = "model.h"
    head = "never"
    reads = "n_embd n_head n_layer n_positions layer_norm_epsilon reorder_and_upcast_attn"

    def outside(self, config: Any) -> Places:
        return {"embedding": "model.wte", "embed_positions": "model.wpe", "norm": "model.ln_f"}

    def inside(self, config: Any) -> Places:
        return {
            "input_layernorm": "ln_1",
            **{f"self_attn.{part}_proj": "attn.c_attn" for part in "qkv"},
            "self_attn.o_proj": "attn.c_proj",
            "post_attention_layernorm": "ln_2",
            "mlp.up_proj": "mlp.c_fc",
            "mlp.down_proj": "mlp.c_proj",
        }

    def keys(self, config: Any) -> Config:
        return {"n_ctx": config.n_positions}

    def assumed(self, config: Any) -> Config:
        # The MLP is always four times as wide as the model, which an unset n_inner means too.
        width = 4 * config.n_embd if config.n_inner else config.n_inner
        return {
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "activation_function": "gelu_new",
            "n_inner": width,
        }


class Gpt2Family(Family):
    model_types = ("gpt2",)
    gguf = (Gpt2Gguf,)
    mlx = Gpt2Mlx
    rank_files = Gpt2
