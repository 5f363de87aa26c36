"""What a model of a declared family computes, in terms that no family owns, and the store's names for its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from stages.models.table import MODULE_LIMIT, Sizes

TOP_ROLES = {
    "embedding": "model.embed_tokens",
    "positions": "model.embed_positions",
    "norm": "model.norm",
    "head": "lm_head",
}
LAYER_ROLES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "router": "mlp.router",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
MLP = ("gate", "up", "down")
FUSED = (("q", "k", "v"), ("out",), ("gate", "up"), ("down",))  # engines run each as one layer
PROJECTIONS = tuple(role for roles in FUSED for role in roles)


def store_name(role: str, layer: int | None = None, expert: int | None = None) -> str:
    if layer is None:
        return f"{TOP_ROLES[role]}.weight"
    inner = (
        LAYER_ROLES[role]
        if expert is None
        else LAYER_ROLES[role].replace("mlp.", f"mlp.experts.{expert}.")
    )
    return f"model.layers.{layer}.{inner}.weight"


@dataclass(frozen=True)
class Spec(Sizes):
    top_k: int = 0
    router_norm: float | None = 1.0  # the chosen experts' weights are divided by this norm of them
    activation: str = "silu"
    gated: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    biased: tuple[str, ...] = ()  # roles
    qk_norm: bool = False
    rope_theta: float | None = None  # None: positions are learned
    rope_scaling: dict[str, Any] | None = None
    clip_qkv: float | None = None
    sliding_window: int | None = None
    tied: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_scale: float | None = None  # None: 1/sqrt(head_size)
    logits_divisor: float = 1.0
    oddities: tuple[
        str, ...
    ] = ()  # config keys that change what it computes in ways that no field here says

    def __post_init__(self) -> None:
        counts = ["hidden", "layers", "heads", "kv_heads", "head_size", "ffn", "vocab", "positions"]
        for name in counts + (["experts", "top_k"] if self.experts != 0 else []):
            if type(value := getattr(self, name)) is not int or not 0 < value < 1 << 25:
                raise ValueError(f"it gives the model's {name} as {value!r}")
        numbers = ["norm_eps", "embedding_multiplier", "residual_multiplier", "logits_divisor"]
        for name in numbers + [
            n
            for n in ("rope_theta", "clip_qkv", "attention_scale", "sliding_window")
            if getattr(self, n) is not None
        ]:
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < 1e30:
                raise ValueError(f"it gives the model's {name} as {value!r}")
        if self.heads % self.kv_heads or self.top_k > self.experts:
            raise ValueError("its numbers of heads or of experts do not fit each other")
        if self.layers * (10 + 3 * self.experts) > MODULE_LIMIT:
            raise ValueError(f"it describes more than the limit of {MODULE_LIMIT} modules")

    def has(self, role: str) -> bool:
        optional = {
            "q_norm": self.qk_norm,
            "k_norm": self.qk_norm,
            "router": self.experts,
            "gate": self.gated,
        }
        return not self.rope_theta if role == "positions" else bool(optional.get(role, True))

    def shape(self, role: str) -> tuple[int, ...]:
        """Linear weights are [outputs, inputs]."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {
            "embedding": self.vocab,
            "head": self.vocab,
            "positions": self.positions,
            "router": self.experts,
        }
        rows |= {"q": queries, "k": keys, "v": keys, "gate": self.ffn, "up": self.ffn}
        if role in rows:
            return rows[role], self.hidden
        if role in ("out", "down"):
            return self.hidden, queries if role == "out" else self.ffn
        return (self.head_size if role in ("q_norm", "k_norm") else self.hidden,)
