"""Mistral, Mixtral and Ministral 3, and the tower of Mistral Small."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.store import Store
from stages.families.llama import ATTENTION, Llama, LlamaGguf, LlamaMlx
from stages.models.architecture import Stored
from stages.models.family import Family, Vision
from stages.models.model import model_of
from stages.models.obeyed import head_size
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, EXPERTS, Shapes, mlp
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import GgufTower, in_blocks
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, EvenHeadsMlx, stacked_experts
from stages.targets.mlx_tower import Assumed, MlxTower
from stages.targets.transforms import rope_pairs


class Mistral(Llama):
    model_type = "mistral"
    served_as = "MistralForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"sliding_window": config["sliding_window"], "biased": ()}


class Mixtral(Mistral):
    model_type = "mixtral"
    served_as = "MixtralForCausalLM"
    defaults: ClassVar = {
        **Mistral.defaults,
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    }
    inside = (
        *ATTENTION,
        Stored("block_sparse_moe.gate", "router", live="mlp.gate"),
        Stored("block_sparse_moe.experts.{expert}.w1", "gate"),
        Stored("block_sparse_moe.experts.{expert}.w3", "up"),
        Stored("block_sparse_moe.experts.{expert}.w2", "down"),
    )

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        experts = {
            "experts": config.get("num_local_experts", 8),
            "top_k": config.get("num_experts_per_tok", 2),
        }
        return super().differences(config) | experts


class MixtralGguf(LlamaGguf):
    model_type = "mixtral"
    marker = "expert_count"  # llama.cpp calls it llama too, and this key tells the two apart
    keys = DENSE | EXPERTS


class Ministral3Gguf(LlamaGguf):
    architecture = "mistral3"
    model_type = "ministral3"

    def rope_settings(self, config: Any) -> Metadata:
        rope = config.rope_parameters
        abilities = (*self.ropes, "mscale", "betas")
        settings = gguf_rope.settings_for(config, head_size(config), abilities)
        settings["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
        settings[gguf_rope.ORIGINAL] = rope["original_max_position_embeddings"]
        if rope.get("mscale_all_dim"):
            # Only the two mscales' ratio counts, and any but 1 has been refused. llama.cpp takes
            # the first as 1, so that is what the second must be.
            settings[gguf_rope.MSCALE] = 1.0
        return settings

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        original_length = settings.get(gguf_rope.ORIGINAL, settings["context_length"])
        rope = config["rope_parameters"]
        rope["llama_4_scaling_beta"] = settings.get("attention.temperature_scale", 0.0)
        rope["original_max_position_embeddings"] = original_length
        if mscale := settings.get(gguf_rope.MSCALE):
            rope["mscale"] = 1.0  # as llama.cpp takes it: a file has no key for it
            rope["mscale_all_dim"] = mscale
        return config


class MistralMlx(LlamaMlx):
    model_type = "mistral"


class Ministral3Mlx(MistralMlx):
    model_type = "ministral3"
    rope_keys = "nested"


class MixtralMlx(EvenHeadsMlx):
    model_type = "mixtral"
    ropes = ("default",)
    reads = EXPERT_KEYS

    def inside(self, config: Any) -> Places:
        return {
            **stacked_experts("mlp.experts", "block_sparse_moe.switch_mlp"),
            "mlp.router": "block_sparse_moe.gate",
        }


class PixtralTowerGguf(GgufTower):
    projector = "pixtral"

    def places(self) -> Places:
        pairs = rope_pairs(self.vision.num_attention_heads, self.vision.head_dim)
        block: Places = {
            "attention.q_proj": To("attn_q", pairs),
            "attention.k_proj": To("attn_k", pairs),
            "attention.v_proj": "attn_v",
            "attention.o_proj": "attn_out",
            "attention_norm": "ln1",
            "ffn_norm": "ln2",
            **mlp("feed_forward"),
        }
        return {
            **in_blocks("transformer.layers", block),
            "patch_conv": "v.patch_embd",
            "ln_pre": "v.pre_ln",
            "multi_modal_projector.norm": "mm.input_norm",
            "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
            "multi_modal_projector.linear_1": "mm.1",
            "multi_modal_projector.linear_2": "mm.2",
        }

    def settings(self) -> Metadata:
        return super().settings() | {
            "attention.layer_norm_epsilon": 1e-5,
            "spatial_merge_size": self.config.spatial_merge_size,
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        return {
            "rope_theta": (self.vision.rope_parameters["rope_theta"], 10000),
            "vision_feature_layer": (self.config.vision_feature_layer, -1),
            "projector_hidden_act": (self.config.projector_hidden_act, "gelu"),
        }

    def further_tensors(self, store: Store) -> dict[str, Entry]:
        """Returns the embedding of [IMG_BREAK], with which llama.cpp ends each row of a picture."""
        token = self.model.tokenizer().get_vocab().get("[IMG_BREAK]")
        if token is None:
            raise UserError(
                "The tokenizer has no [IMG_BREAK], which pictures need. Use export.vision=false."
            )
        embedding = store[model_of(store).table.embedding.weight]
        row = embedding.narrow(0, token, 1)
        return {"v.token_embd.img_break": row.reshape(row.shape[1])}


class PixtralTowerMlx(MlxTower):
    renames = {r"vision_tower\.": "vision_tower.vision_model."}

    def config_around(self, text_config: Config) -> Config:
        config = super().config_around(text_config)
        config["vision_config"]["rope_theta"] = self.vision.rope_parameters["rope_theta"]
        return config

    def assumed(self) -> Assumed:
        return {
            "the tower's hidden_act": (self.vision.hidden_act, "silu"),
            "projector_hidden_act": (self.config.projector_hidden_act, "gelu"),
            "vision_feature_layer": (self.config.vision_feature_layer, -1),
        }


class MistralFamily(Family):
    model_types = ("mistral",)
    rank_files = Mistral
    gguf = (LlamaGguf,)
    mlx = MistralMlx


class MixtralFamily(Family):
    model_types = ("mixtral",)
    rank_files = Mixtral
    gguf = (MixtralGguf,)
    mlx = MixtralMlx


class Ministral3Family(Family):
    model_types = ("ministral3",)
    gguf = (Ministral3Gguf,)
    mlx = Ministral3Mlx


class Mistral3Vision(Vision):
    model_types = ("mistral3",)
    processor = ("pixtral", "PixtralProcessor")
    projectors = r"\.multi_modal_projector\.linear_2\."
    gguf = PixtralTowerGguf
    mlx = PixtralTowerMlx
