"""How an MLX folder lays out a family: where mlx-lm's tensors and config are not transformers'."""

from __future__ import annotations

from typing import Any, ClassVar

from stages.models.obeyed import FULL
from stages.models.table import WeightInfo
from stages.targets.family_layout import Config, FamilyLayout
from stages.targets.layout import Places, Spot, To
from stages.targets.transforms import View

EXPERT_KEYS = "num_experts num_local_experts num_experts_per_tok moe_intermediate_size"
ROUTING_KEYS = f"""{EXPERT_KEYS} n_routed_experts n_shared_experts routed_scaling_factor n_group
    topk_group norm_topk_prob first_k_dense_replace attention_bias"""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def stacked_experts(experts: str, as_module: str) -> dict[str, str]:
    """Returns the places that stack each projection of all experts under one module."""
    return {f"{experts}.{name}": f"{as_module}.{name}" for name in PROJECTIONS}


def channels_last(name: str, length: int) -> Places:
    """Returns the place of a convolution's kernel of that length. MLX has its channels last."""
    return {f"{name}.weight": To(f"{name}.weight", View((-1, length, 1)))}


def period_and_layers(config: Any, usual: str) -> tuple[int, list[str]]:
    """Returns the period of the layers with full attention, and the layer types that it implies.

    All other layers have the type `usual`.
    """
    layers = config.num_hidden_layers
    period = layers + 1  # which none of them reaches
    if FULL in config.layer_types:
        period = config.layer_types.index(FULL) + 1
    layer_types = [usual if (layer + 1) % period else FULL for layer in range(layers)]
    return period, layer_types


class MlxLayout(FamilyLayout):
    """A family in mlx-lm: the names of its tensors, and what the engine reads of its config."""

    engine = "mlx-lm"
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")

    # Set if mlx-lm knows the family only inside another model, to that one's model_type. The config
    # then goes under text_config, and the tensors' names start with `language_model.`.
    wrapper: ClassVar[str | None] = None
    layers: ClassVar[str] = "model.layers"
    has_partial_rope: ClassVar[bool] = False
    # Where mlx-lm reads RoPE's settings: in "flat" keys such as rope_theta, in the "nested"
    # rope_parameters, or in "either".
    rope_keys: ClassVar[str] = "flat"
    # The config keys that mlx-lm obeys as transformers does, with spaces between them, besides the
    # sizes that all families have. For any other, it is taken to use transformers' default.
    reads: ClassVar[str] = ""

    def outside(self, config: Any) -> Places:
        return {"embedding": "model.embed_tokens", "head": "lm_head"}

    def inside(self, config: Any) -> Places:
        return stacked_experts("mlp.experts", "mlp.switch_mlp")

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        """Leaves the weight its own name."""
        if spot.layer is None:
            return To(f"model.{spot.name}")
        return To(spot.name)

    def full_name(self, name: str, layer: int | None) -> str:
        return name if layer is None else f"{self.layers}.{layer}.{name}"

    def keys(self, config: Any) -> Config:
        """Returns the keys that mlx-lm reads, and that transformers does not write in that form."""
        return {}

    def assumed(self, config: Any) -> Config:
        """Returns the values that mlx-lm computes with, whatever the config says."""
        return {"hidden_act": "silu"}


class EvenHeadsMlx(MlxLayout):
    """A family for which mlx-lm takes a head's size to be the width over the heads."""

    def assumed(self, config: Any) -> Config:
        head_size = config.hidden_size // config.num_attention_heads
        return super().assumed(config) | {"head_dim": head_size}
