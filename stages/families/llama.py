"""Llama, which most other families are a variation of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from stages.models.architecture import Architecture, Stored
from stages.models.family import Family
from stages.models.spec import MLP, Spec
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import GgufLayout, Shapes, paired
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import MlxLayout

ATTENTION = (
    Stored("input_layernorm", "attention_norm"),
    Stored("self_attn.q_proj", "q"),
    Stored("self_attn.k_proj", "k"),
    Stored("self_attn.v_proj", "v"),
    Stored("self_attn.q_norm", "q_norm"),
    Stored("self_attn.k_norm", "k_norm"),
    Stored("self_attn.o_proj", "out"),
    Stored("post_attention_layernorm", "mlp_norm"),
)


def rotary(config: Mapping[str, Any], default_theta: float) -> dict[str, Any]:
    """Returns a Spec's rope_theta and rope_scaling, from either generation of a config's keys."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", None) or config.get("rope_theta") or default_theta
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return {"rope_theta": theta, "rope_scaling": None if kind == "default" else scaling}


class Llama(Architecture):
    model_type = "llama"
    served_as = "LlamaForCausalLM"
    layers = "model.layers"
    outside: ClassVar[Sequence[Stored]] = (
        Stored("model.embed_tokens", "embedding"),
        Stored("model.norm", "norm"),
        Stored("lm_head", "head"),
    )
    inside: ClassVar[Sequence[Stored]] = (
        *ATTENTION,
        *(Stored(f"mlp.{role}_proj", role) for role in MLP),
    )
    # transformers' values for absent keys, where they are not Llama's.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def spec(self, config: Mapping[str, Any]) -> Spec:
        config = {**self.defaults, **config}
        heads = config["num_attention_heads"]
        biased: tuple[str, ...] = ()
        if config.get("attention_bias"):
            biased += ("q", "k", "v", "out")
        if config.get("mlp_bias"):
            biased += MLP
        fields = {
            "hidden": config["hidden_size"],
            "layers": config["num_hidden_layers"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_size": config.get("head_dim") or config["hidden_size"] // heads,
            "ffn": config["intermediate_size"],
            "vocab": config["vocab_size"],
            "positions": config.get("max_position_embeddings", 2048),
            "activation": str(config.get("hidden_act", "silu")),
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "biased": biased,
            "tied": bool(config.get("tie_word_embeddings")),
        }
        fields |= rotary(config, default_theta=10000.0)
        fields |= self.differences(config)
        return Spec(**fields)

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields of the Spec that a related family reads differently."""
        return {}


class LlamaGguf(GgufLayout):
    architecture = "llama"
    ropes = (*GgufLayout.ropes, "frequencies")
    model_type = "llama"

    def inside(self, config: Any) -> Places:
        return {**super().inside(config), **paired(config)}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        biases = {
            "attention_bias": "blk.0.attn_output.bias" in shapes,
            "mlp_bias": "blk.0.ffn_down.bias" in shapes,
        }
        return super().config(settings, shapes) | biases


class LlamaMlx(MlxLayout):
    model_type = "llama"
    reads = "attention_bias mlp_bias"


class LlamaFamily(Family):
    model_types = ("llama",)
    rank_files = Llama
    gguf = (LlamaGguf,)
    mlx = LlamaMlx
