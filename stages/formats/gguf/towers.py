"""A vision model's tower and projector, which llama.cpp takes from a second file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pipeline.entry import Entry
from pipeline.errors import UserError, refuse
from pipeline.files import read_json
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.container import Metadata
from stages.formats.gguf.families.family import mlp
from stages.formats.gguf.layout import is_matrix
from stages.formats.gguf.settings import differences
from stages.formats.gguf.tensors import in_file
from stages.models.model import Model, model_of
from stages.models.table import WeightInfo
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.lazy_rounding import rounded
from stages.numerics.rounding import Rounding
from stages.sources.companions import PROCESSOR_CONFIGS
from stages.targets.layout import Places, Spot, TargetTensor, To, places_of, target_tensors
from stages.targets.transforms import Pick, PlusOne, View, rope_pairs

_GELU = ("gelu", "gelu_pytorch_tanh", "gelu_new")


def _in_blocks(module: str, places: Places) -> Places:
    each = {name: To(to) if isinstance(to, str) else to for name, to in places.items()}
    return {
        f"{module}.#.{name}": To(f"v.blk.#.{to.name}", *to.transforms) for name, to in each.items() if type(to) is To
    }


class Tower:
    """In `places`, # stands for the number of a block."""

    projector: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]

    def __init__(self, model: Model, processor: dict[str, Any]) -> None:
        self.model, self.processor, self.config = model, processor, model.live_config()
        self.vision = self.config.vision_config

    def places(self) -> Places:
        raise NotImplementedError

    def settings(self) -> Metadata:
        """Under clip.vision."""
        return {
            "image_size": self.vision.image_size,
            "block_count": self.vision.num_hidden_layers,
            "attention.head_count": self.vision.num_attention_heads,
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        """Values of the config, with those that llama.cpp takes for granted."""
        return {}

    def layout(self) -> list[TargetTensor]:
        def placed() -> Iterator[tuple[WeightInfo, Spot, To]]:
            for info in self.model.table.stacks["tower"]:
                name = re.sub(r"^model\.(visual\.|vision_(tower|model)\.)?", "", info.weight)
                number = re.search(r"\.(\d+)\.", name)
                spot = Spot(number and int(number[1]), re.sub(r"\.\d+\.", ".#.", name, count=1))
                for to in places_of(spot, places):
                    yield info, spot, To(self.numbered(to.name, spot.layer or 0), *to.transforms)

        places = self.places()
        return target_tensors(placed())

    def numbered(self, name: str, number: int) -> str:
        return name.replace("#", str(number))

    def text_settings(self) -> Metadata:
        return {}

    def tensors(self, store: Store) -> dict[str, Entry]:
        found = {tensor.name: in_file(tensor, store) for tensor in self.layout()}
        return {name: entry.to(torch.float32) if "_embd" in name else entry for name, entry in found.items()}

    def in_q8_0(self, store: Store) -> dict[str, Entry]:
        """The linear layers whose rows fill whole blocks. The others stay floats."""
        rounding = Rounding(BLOCK_TYPES["Q8_0"])
        infos = (tensor.first for tensor in self.layout() if tensor.first.kind == "linear" and is_matrix(tensor))
        fitting = (info for info in infos if not info.shape[1] % rounding.encoding.group)
        return {info.weight: rounded([store[info.weight]], rounding)[0] for info in fitting}

    def metadata(self) -> Metadata:
        vision = self.vision
        activation = "gelu" if vision.hidden_act in _GELU else "silu"
        refuse(
            f"llama.cpp would run this vision tower with {key}={value}, and the model has {own}. "
            "To write the language model alone, use export.vision=false."
            for key, (own, value) in (self.assumed() | {"hidden_act": (vision.hidden_act, activation)}).items()
            if own != value and not (own in _GELU and value == "gelu")
        )
        settings = self.settings() | {
            "patch_size": vision.patch_size,
            "embedding_length": vision.hidden_size,
            "feed_forward_length": vision.intermediate_size,
            "projection_dim": self.model.table.sizes.hidden,
            **{key: [float(each) for each in self.processor[key]] for key in ("image_mean", "image_std")},
        }
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.projector,
            f"clip.use_{activation}": True,
            **{f"clip.vision.{key}": value for key, value in settings.items()},
        }

    def problems(self, keys: Metadata) -> Iterator[str]:
        wanted = self.metadata()
        return differences({key: keys.get(key) for key in wanted}, wanted)


class _Siglip(Tower):
    def places(self) -> Places:
        # llama.cpp takes an MLP that is as wide as the tower for one of its own old files, which had the names swapped.
        up, down = ("down", "up") if self.vision.intermediate_size == self.vision.hidden_size else ("up", "down")
        block = {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
        block |= {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": f"ffn_{up}", "mlp.fc2": f"ffn_{down}"}
        return {
            **_in_blocks("encoder.layers", block),
            "embeddings.patch_embedding": "v.patch_embd",
            "embeddings.position_embedding": "v.position_embd",
            "post_layernorm": "v.post_ln",
        }

    def settings(self) -> Metadata:
        return super().settings() | {"attention.layer_norm_epsilon": self.vision.layer_norm_eps}


class SmolVlm(_Siglip):
    projector, model_types = "idefics3", ("idefics3", "smolvlm")

    def places(self) -> Places:
        return {**super().places(), "connector.modality_projection.proj": "mm.model.fc"}

    def settings(self) -> Metadata:
        longest = self.processor.get("size", {}).get("longest_edge", self.vision.image_size)
        return super().settings() | {"projector.scale_factor": self.config.scale_factor, "preproc_image_size": longest}


class Gemma3(_Siglip):
    projector, model_types = "gemma3", ("gemma3",)

    def places(self) -> Places:
        return {
            **super().places(),
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
            "multi_modal_projector.mm_soft_emb_norm": To("mm.soft_emb_norm", PlusOne()),
        }

    def settings(self) -> Metadata:
        patches = self.vision.image_size // self.vision.patch_size
        return super().settings() | {"projector.scale_factor": patches // math.isqrt(self.config.mm_tokens_per_image)}

    def tensors(self, store: Store) -> dict[str, Entry]:
        found, name = super().tensors(store), "mm.input_projection.weight"
        return found | {name: found[name].to(torch.float32)}  # llama.cpp transposes it, and cannot in bfloat16


class Pixtral(Tower):
    projector, model_types = "pixtral", ("mistral3",)

    def places(self) -> Places:
        pairs = rope_pairs(self.vision.num_attention_heads, self.vision.head_dim)
        block: Places = {
            **{f"attention.{part}_proj": To(f"attn_{part}", pairs) for part in "qk"},
            **{"attention.v_proj": "attn_v", "attention.o_proj": "attn_out"},
            **{"attention_norm": "ln1", "ffn_norm": "ln2", **mlp("feed_forward")},
        }
        projector = {"norm": "input_norm", "patch_merger.merging_layer": "patch_merger", "linear_1": 1, "linear_2": 2}
        return {
            **_in_blocks("transformer.layers", block),
            "patch_conv": "v.patch_embd",
            "ln_pre": "v.pre_ln",
            **{f"multi_modal_projector.{name}": f"mm.{to}" for name, to in projector.items()},
        }

    def settings(self) -> Metadata:
        own = {"attention.layer_norm_epsilon": 1e-5, "spatial_merge_size": self.config.spatial_merge_size}
        return super().settings() | own

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        return {
            "rope_theta": (self.vision.rope_parameters["rope_theta"], 10000),
            "vision_feature_layer": (self.config.vision_feature_layer, -1),
            "projector_hidden_act": (self.config.projector_hidden_act, "gelu"),
        }

    def tensors(self, store: Store) -> dict[str, Entry]:
        """It ends each row of a picture with that token's embedding."""
        if (token := self.model.tokenizer().get_vocab().get("[IMG_BREAK]")) is None:
            raise UserError("The tokenizer has no [IMG_BREAK], which pictures need. Use export.vision=false.")
        row = store[model_of(store).table.embedding.weight].narrow(0, token, 1)
        return super().tensors(store) | {"v.token_embd.img_break": row.reshape(row.shape[1]).to(torch.float32)}


class Qwen3Vl(Tower):
    projector, model_types = "qwen3vl_merger", ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

    @property
    def taps(self) -> list[int]:
        """The blocks whose outputs are added to the first layers of the language model."""
        return list(self.vision.deepstack_visual_indexes) if "_vl" in self.config.model_type else []

    def places(self) -> Places:
        block = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
        frame = View((self.vision.hidden_size, -1, self.vision.patch_size, self.vision.patch_size))
        frames = (To(f"v.patch_embd.weight{'.1' * time}", Pick((time,), axis=2), frame) for time in (0, 1))
        merger = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
        return {
            **_in_blocks("blocks", block | {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}),
            "patch_embed.proj.weight": tuple(frames),
            "patch_embed.proj.bias": "v.patch_embd.bias",
            "pos_embed": "v.position_embd",
            **{"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
            **{f"deepstack_merger_list.#.{name}": f"v.deepstack.#.{to}" for name, to in merger.items()},
        }

    def numbered(self, name: str, number: int) -> str:
        return super().numbered(name, self.taps[number] if "deepstack" in name else number)

    def settings(self) -> Metadata:
        return {
            "image_size": math.isqrt(self.vision.num_position_embeddings) * self.vision.patch_size,
            "block_count": self.vision.depth,
            "attention.head_count": self.vision.num_heads,
            "attention.layer_norm_epsilon": 1e-6,
            "spatial_merge_size": self.vision.spatial_merge_size,
            "is_deepstack_layers": [block in self.taps for block in range(self.vision.depth)],
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        return {
            **{key: (getattr(self.vision, key), 2) for key in ("temporal_patch_size", "spatial_merge_size")},
            "rope_theta": (self.vision.rope_parameters["rope_theta"], 10000),
        }

    def text_settings(self) -> Metadata:
        return {"n_deepstack_layers": len(self.taps)} if self.taps else {}


def tower_of(model: Model) -> Tower | None:
    """None if llama.cpp's form of it is not known, or if the model has no processor to say how pictures are scaled."""
    if model.table.lacks_tower:
        return None
    kinds = (each for each in (SmolVlm, Gemma3, Pixtral, Qwen3Vl) if model.model_type in each.model_types)
    files = (read_json(model.companions[name]) for name in PROCESSOR_CONFIGS if name in model.companions)
    processors = (own for each in files if "image_mean" in (own := each.get("image_processor", each)))
    return kind(model, processor) if (kind := next(kinds, None)) and (processor := next(processors, None)) else None
