"""How an MLX folder lays out a family: where mlx-lm departs from transformers, in tensors and in the config."""

from __future__ import annotations

from typing import Any, ClassVar

from stages.models.obeyed import FULL
from stages.models.table import WeightInfo
from stages.targets.family_layout import Config, FamilyLayout
from stages.targets.layout import Places, Spot, To
from stages.targets.transforms import View

EXPERT_KEYS = "num_experts num_local_experts num_experts_per_tok moe_intermediate_size"
ROUTING_KEYS = f"""{EXPERT_KEYS} n_routed_experts n_shared_experts routed_scaling_factor n_group topk_group
    norm_topk_prob first_k_dense_replace attention_bias"""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def stacked_experts(experts: str, as_module: str) -> dict[str, str]:
    return {f"{experts}.{name}": f"{as_module}.{name}" for name in PROJECTIONS}


def channels_last(name: str, length: int) -> Places:
    """MLX has a kernel's channels last."""
    return {f"{name}.weight": To(f"{name}.weight", View((-1, length, 1)))}


def period_and_layers(config: Any, usual: str) -> tuple[int, list[str]]:
    """How often a layer sees the whole text, and the layers' types that follow from that."""
    period = (
        config.layer_types.index(FULL) + 1
        if FULL in config.layer_types
        else config.num_hidden_layers + 1
    )
    return period, [
        usual if (layer + 1) % period else FULL for layer in range(config.num_hidden_layers)
    ]


class MlxLayout(FamilyLayout):
    engine = "mlx-lm"
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")

    wrapper: ClassVar[str | None] = (
        None  # the model_type that mlx-lm has it under, with the prefix language_model
    )
    layers: ClassVar[str] = "model.layers"
    has_partial_rope: ClassVar[bool] = False
    rope_keys: ClassVar[str] = (
        "flat"  # it reads rope_theta and its kin, the "nested" rope_parameters, or "either"
    )
    reads: ClassVar[str] = (
        ""  # the keys that it obeys as transformers does, besides the sizes that all families have
    )

    def outside(self, config: Any) -> Places:
        return {"embedding": "model.embed_tokens", "head": "lm_head"}

    def inside(self, config: Any) -> Places:
        return stacked_experts("mlp.experts", "mlp.switch_mlp")

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        """It keeps its name."""
        return To(f"model.{spot.name}" if spot.layer is None else spot.name)

    def full_name(self, name: str, layer: int | None) -> str:
        return name if layer is None else f"{self.layers}.{layer}.{name}"

    def keys(self, config: Any) -> Config:
        """Those that mlx-lm reads, and that transformers does not write so."""
        return {}

    def assumed(self, config: Any) -> Config:
        """What mlx-lm computes with, whatever the config says."""
        return {"hidden_act": "silu"}


class EvenHeadsMlx(MlxLayout):
    def assumed(self, config: Any) -> Config:
        return super().assumed(config) | {
            "head_dim": config.hidden_size // config.num_attention_heads
        }
