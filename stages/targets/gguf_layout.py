"""How a GGUF file lays out a family, and the parts that several share.

What its keys do not say, llama.cpp assumes. `config` gives those values where they are not transformers' defaults. A
model is written only if the config that is read back from its keys is its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

from pipeline.errors import UserError
from stages.models.obeyed import FULL, LINEAR, SLIDING, head_size
from stages.models.table import WeightInfo
from stages.targets import gguf_rope
from stages.targets.family_layout import Config, FamilyLayout
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, Spot, To
from stages.targets.transforms import Decay, PlusOne, Shape, View, rope_pairs

Shapes = Mapping[str, Shape]  # of the file's tensors
CONVERTING = (
    "Make a float file with llama.cpp's `python convert_hf_to_gguf.py MODEL --outtype bf16 --outfile float.gguf`, "
    "and then use `run recipe=gguf model.path=MODEL export.like=float.gguf`."
)

HEADS, KV_HEADS, HEAD_SIZE = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
)
WIDTH, EPSILON, WINDOW = (
    "feed_forward_length",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
)
PERIOD, LOCAL_BASE = "attention.sliding_window_pattern", "rope.freq_base_swa"
DENSE = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    WIDTH: "intermediate_size",
    HEADS: "num_attention_heads",
    KV_HEADS: "num_key_value_heads",
    EPSILON: "rms_norm_eps",
}
EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
SIGMOID = {"expert_gating_func": 2}


def mlp(module: str, ending: str = "") -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{ending}" for part in ("gate", "up", "down")}


def plus_one(places: Places, but: str = "") -> Places:
    """For norms that multiply by one plus their weight."""
    norms = {
        name: to
        for name, to in places.items()
        if isinstance(to, str) and to.endswith("norm") and to != but
    }
    return {**places, **{name: To(to, PlusOne()) for name, to in norms.items()}}


def paired(config: Any, module: str = "self_attn") -> Places:
    """For a RoPE that turns neighbouring rows of q and k together."""
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}
    return {
        f"{module}.{part}_proj": To(f"attn_{part}", rope_pairs(heads[part], head_size(config)))
        for part in heads
    }


def periodic(settings: Metadata, period: int, usual: str = SLIDING) -> list[str]:
    return [usual if (layer + 1) % period else FULL for layer in range(settings["block_count"])]


def period_of(config: Any) -> int:
    """Without any full layer llama.cpp does not run, so that has no period."""
    return int(config.layer_types.index(FULL) + 1 if FULL in config.layer_types else 1)


@cache
def usual_places(architecture: str) -> dict[str, str]:
    """llama.cpp's names for the modules of a layer, from its own package. One that it lacks gets Llama's."""
    import gguf

    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    places = {}
    for kind in (gguf.MODEL_ARCH.LLAMA, known.get(architecture, gguf.MODEL_ARCH.LLAMA)):
        for name, (_, target) in gguf.get_tensor_name_map(kind, 1).mapping.items():
            if name.startswith("model.layers.0."):
                places[name.removeprefix("model.layers.0.")] = target.removeprefix("blk.0.")
    return places


class GgufLayout(FamilyLayout):
    engine = "llama.cpp"
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")

    architecture: ClassVar[str]  # llama.cpp's name
    marker: ClassVar[str | None] = (
        None  # a key that tells its files from others of the architecture
    )
    keys: ClassVar[Mapping[str, str]] = DENSE  # the config's key for each of the file's
    defaults: ClassVar[Metadata] = {}  # llama.cpp's, for keys that a file lacks
    assumed: ClassVar[Config] = {}
    inert: ClassVar[
        tuple[str, ...]
    ] = ()  # config keys that change nothing, or whose effect another key has
    has_head_size: ClassVar[bool] = True  # or else it is the width over the heads
    unread: ClassVar[
        tuple[str, ...]
    ] = ()  # globs of tensors that other tools' files hold for nothing
    tokenizer_model: ClassVar[str | None] = (
        None  # llama.cpp's kind for the family's own, which cuts text at line breaks
    )
    shown_tokens: ClassVar[
        tuple[str, ...]
    ] = ()  # special ones that a server must print, as it parses them

    def outside(self, config: Any) -> Places:
        return {"embedding": "token_embd", "norm": "output_norm", "head": "output"}

    def inside(self, config: Any) -> Places:
        return usual_places(self.architecture)

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        raise UserError(f"quantkiln knows no place for {info.weight} in a GGUF file. {CONVERTING}")

    def full_name(self, name: str, layer: int | None) -> str:
        whole = f"{name}.weight" if name.endswith("_exps") else name
        return whole if layer is None else f"blk.{layer}.{whole}"

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        """Keys within the architecture's, and under the names of `gguf_rope.TENSORS` a factor on each wavelength."""
        found = {
            key: vars(config).get(config.attribute_map.get(name, name)) or 0
            for key, name in self.keys.items()
        }
        found |= {
            key: float(value)
            for key, value in found.items()
            if key.endswith(("epsilon", "scale", "capping"))
        }
        sizes = dict.fromkeys((HEAD_SIZE, "attention.value_length"), head_size(config))
        return found | sizes | self.rope_settings(config)

    def rope_settings(self, config: Any) -> Metadata:
        return gguf_rope.settings_for(config, head_size(config), self.ropes)

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        """The reverse: that with which transformers computes what llama.cpp does."""
        size = (
            settings[HEAD_SIZE]
            if self.has_head_size
            else settings["embedding_length"] // settings[HEADS]
        )
        found = {name: settings[key] for key, name in self.keys.items()}
        return {
            **found,
            "head_dim": size,
            "rope_parameters": gguf_rope.parameters_for(settings),
            **self.assumed,
        }


class WindowedGguf(GgufLayout):
    """Every so many layers, one sees the whole text. The others slide, with a RoPE of their own that is not scaled."""

    def rope_settings(self, config: Any) -> Metadata:
        local = gguf_rope.settings_for(config, head_size(config), ("default",), SLIDING)[
            "rope.freq_base"
        ]
        own = gguf_rope.settings_for(config, head_size(config), self.ropes, FULL)
        window = config.sliding_window if SLIDING in config.layer_types else 0
        return own | {WINDOW: window, PERIOD: period_of(config), LOCAL_BASE: local}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        local = {
            "rope_type": "default",
            "rope_theta": settings.get(LOCAL_BASE, settings["rope.freq_base"]),
        }
        return config | {
            "sliding_window": settings[WINDOW] or settings["context_length"],
            "layer_types": periodic(settings, settings[PERIOD] if settings[WINDOW] else 1),
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        }


class HybridGguf(GgufLayout):
    """Most layers have a convolution or a Mamba in place of attention. Those have no key-value heads."""

    other = LINEAR

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        heads = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
        return super().settings(config, shapes) | {KV_HEADS: heads}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        heads = settings[KV_HEADS]
        layers = [FULL if each else self.other for each in heads]
        return super().config(settings, shapes) | {
            "num_key_value_heads": max(heads),
            "layer_types": layers,
        }


def mamba(module: str, kernel: int, groups: int) -> Places:
    return {
        f"{module}.in_proj": "ssm_in",
        f"{module}.conv1d.weight": To("ssm_conv1d.weight", View((-1, kernel))),
        f"{module}.conv1d.bias": "ssm_conv1d.bias",
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": To("ssm_a", Decay(), View((-1, 1))),
        f"{module}.D": To("ssm_d", View((-1, 1))),
        f"{module}.norm": To("ssm_norm", View((groups, -1))),
        f"{module}.out_proj": "ssm_out",
    }
