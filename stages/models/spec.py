"""What a model of a declared family computes, in terms that no family owns.

The store's names for its tensors are here too.

A *role* says what a weight does. `TOP_ROLES` and `LAYER_ROLES` list them all, each with its
module's name in the store, which is Llama's whatever the family.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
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
PROJECTIONS = tuple(chain.from_iterable(FUSED))

# Bounds that only a damaged config passes.
_COUNT_LIMIT = 1 << 25
_NUMBER_LIMIT = 1e30


def store_name(role: str, layer: int | None = None, expert: int | None = None) -> str:
    """The store's name for the weight with that role."""
    if layer is None:
        return f"{TOP_ROLES[role]}.weight"
    inner = LAYER_ROLES[role]
    if expert is not None:
        inner = inner.replace("mlp.", f"mlp.experts.{expert}.")
    return f"model.layers.{layer}.{inner}.weight"


@dataclass(frozen=True)
class Spec(Sizes):
    """A declared model's sizes, and how it computes."""

    top_k: int = 0  # the experts that each token goes to
    # The p of the p-norm by which the chosen experts' routing weights are divided. With 1 they sum
    # to 1, and with None they stay as the softmax gave them.
    router_norm: float | None = 1.0
    activation: str = "silu"
    gated: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    biased: tuple[str, ...] = ()  # the roles that have a bias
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
    # Config keys that change what it computes in ways that no field here says.
    oddities: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._check_counts()
        self._check_numbers()
        if self.heads % self.kv_heads or self.top_k > self.experts:
            raise ValueError("its numbers of heads or of experts do not fit each other")
        # A layer has about ten modules, and three more for each expert.
        if self.layers * (10 + 3 * self.experts) > MODULE_LIMIT:
            raise ValueError(f"it describes more than the limit of {MODULE_LIMIT} modules")

    def _check_counts(self) -> None:
        names = ["hidden", "layers", "heads", "kv_heads", "head_size", "ffn", "vocab", "positions"]
        if self.experts != 0:
            names += ["experts", "top_k"]
        for name in names:
            value = getattr(self, name)
            if type(value) is not int or not 0 < value < _COUNT_LIMIT:
                raise ValueError(f"it gives the model's {name} as {value!r}")

    def _check_numbers(self) -> None:
        names = ["norm_eps", "embedding_multiplier", "residual_multiplier", "logits_divisor"]
        optional = ("rope_theta", "clip_qkv", "attention_scale", "sliding_window")
        names += [name for name in optional if getattr(self, name) is not None]
        for name in names:
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value < _NUMBER_LIMIT:
                raise ValueError(f"it gives the model's {name} as {value!r}")

    def has(self, role: str) -> bool:
        """Whether the model has a weight with that role."""
        if role == "positions":
            return not self.rope_theta
        optional = {
            "q_norm": self.qk_norm,
            "k_norm": self.qk_norm,
            "router": self.experts,
            "gate": self.gated,
        }
        return bool(optional.get(role, True))

    def shape(self, role: str) -> tuple[int, ...]:
        """The shape of the weight with that role. Linear weights are [outputs, inputs]."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        shapes = {
            "embedding": (self.vocab, self.hidden),
            "head": (self.vocab, self.hidden),
            "positions": (self.positions, self.hidden),
            "router": (self.experts, self.hidden),
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            "out": (self.hidden, queries),
            "gate": (self.ffn, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
            "q_norm": (self.head_size,),
            "k_norm": (self.head_size,),
        }
        return shapes.get(role, (self.hidden,))  # the other roles are norms
