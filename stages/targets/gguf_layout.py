"""How a GGUF file lays out a family, and the parts that several families share.

What a file's keys do not say, llama.cpp assumes. `GgufLayout.config` gives those values where they
are not transformers' defaults. A model is written only if the config that is read back from its
keys is its own.

`settings` are a file's metadata keys, without the architecture's name before them. A layer that
"sees the whole text" has full attention, and the *period* is how many layers there are to each one.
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
    "Make a float file with llama.cpp's "
    "`python convert_hf_to_gguf.py MODEL --outtype bf16 --outfile float.gguf`, "
    "and then use `run recipe=gguf model.path=MODEL export.like=float.gguf`."
)

# Keys of a file, after the architecture's name.
HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
HEAD_SIZE = "attention.key_length"
WIDTH = "feed_forward_length"
EPSILON = "attention.layer_norm_rms_epsilon"
WINDOW = "attention.sliding_window"
PERIOD = "attention.sliding_window_pattern"
LOCAL_BASE = "rope.freq_base_swa"

# Sets of a file's keys, each with the config's key that has its value.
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

SIGMOID = {"expert_gating_func": 2}  # the setting for a router that gates with a sigmoid


def mlp(module: str, ending: str = "") -> dict[str, str]:
    """Returns the places of a gated MLP's three projections."""
    return {f"{module}.{part}_proj": f"ffn_{part}{ending}" for part in ("gate", "up", "down")}


def plus_one(places: Places, but: str = "") -> Places:
    """Adds `PlusOne` to the place of each norm, except for the place named `but`.

    It is for norms that multiply by one plus their weight.
    """
    changed = dict(places)
    for name, to in places.items():
        if isinstance(to, str) and to.endswith("norm") and to != but:
            changed[name] = To(to, PlusOne())
    return changed


def paired(config: Any, module: str = "self_attn") -> Places:
    """Returns the places of q and k, for a RoPE that turns neighbouring rows together."""
    size = head_size(config)
    return {
        f"{module}.q_proj": To("attn_q", rope_pairs(config.num_attention_heads, size)),
        f"{module}.k_proj": To("attn_k", rope_pairs(config.num_key_value_heads, size)),
    }


def periodic(settings: Metadata, period: int, usual: str = SLIDING) -> list[str]:
    """Returns the layers' types, where the last layer of each period sees the whole text."""
    return [usual if (layer + 1) % period else FULL for layer in range(settings["block_count"])]


def period_of(config: Any) -> int:
    """Returns after how many layers one sees the whole text.

    llama.cpp does not run a model without any such layer, so no period stands for that. It gets 1.
    """
    if FULL not in config.layer_types:
        return 1
    return int(config.layer_types.index(FULL) + 1)


@cache
def usual_places(architecture: str) -> dict[str, str]:
    """Returns llama.cpp's names for the modules of a layer, from its own package.

    A module that the architecture lacks there gets Llama's name.
    """
    import gguf

    llama = gguf.MODEL_ARCH.LLAMA
    kinds_by_name = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    places = {}
    for kind in (llama, kinds_by_name.get(architecture, llama)):
        one_layer = gguf.get_tensor_name_map(kind, 1)
        for name, (_, target) in one_layer.mapping.items():
            if name.startswith("model.layers.0."):
                places[name.removeprefix("model.layers.0.")] = target.removeprefix("blk.0.")
    return places


class GgufLayout(FamilyLayout):
    """A family in llama.cpp: the names of its tensors, and the keys that stand for its config."""

    engine = "llama.cpp"
    # It may also have the further `abilities` that `gguf_rope.settings_for` lists.
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")

    architecture: ClassVar[str]  # llama.cpp's name
    # A key that tells the family's files from others of the architecture.
    marker: ClassVar[str | None] = None
    keys: ClassVar[Mapping[str, str]] = DENSE  # the config's key for each of the file's
    defaults: ClassVar[Metadata] = {}  # llama.cpp's, for keys that a file lacks
    assumed: ClassVar[Config] = {}  # config values that llama.cpp takes for granted
    # Config keys that may differ in the config that is read back from the file: they change
    # nothing, or another key has their effect.
    inert: ClassVar[tuple[str, ...]] = ()
    # Whether llama.cpp reads a head's size. If not, that is the width over the heads.
    has_head_size: ClassVar[bool] = True
    # Globs of needless tensors that other tools' files hold. Reading skips them without an error.
    unread: ClassVar[tuple[str, ...]] = ()
    # The value of tokenizer.ggml.model, where llama.cpp has a BPE just for the family. That cuts
    # text at line breaks first, so it is used only if no token spans one.
    tokenizer_model: ClassVar[str | None] = None
    # Special tokens that a server parses in the model's output. They are not typed as control
    # tokens, so that they are printed.
    shown_tokens: ClassVar[tuple[str, ...]] = ()

    def outside(self, config: Any) -> Places:
        return {"embedding": "token_embd", "norm": "output_norm", "head": "output"}

    def inside(self, config: Any) -> Places:
        return usual_places(self.architecture)

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        raise UserError(f"quantkiln knows no place for {info.weight} in a GGUF file. {CONVERTING}")

    def full_name(self, name: str, layer: int | None) -> str:
        if name.endswith("_exps"):  # stacked experts
            name += ".weight"
        return name if layer is None else f"blk.{layer}.{name}"

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        """Returns the file's keys for a config, without the architecture's name before them.

        Under the names of `gguf_rope.TENSORS` it may also hold a factor on each wavelength.
        """
        settings: Metadata = {}
        for key, name in self.keys.items():
            attribute = config.attribute_map.get(name, name)
            value = vars(config).get(attribute) or 0
            if key.endswith(("epsilon", "scale", "capping")):
                value = float(value)
            settings[key] = value
        size = head_size(config)
        settings[HEAD_SIZE] = size
        settings["attention.value_length"] = size
        return settings | self.rope_settings(config)

    def rope_settings(self, config: Any) -> Metadata:
        return gguf_rope.settings_for(config, head_size(config), self.ropes)

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        """Reverses `settings`: with this config, transformers computes what llama.cpp does."""
        if self.has_head_size:
            size = settings[HEAD_SIZE]
        else:
            size = settings["embedding_length"] // settings[HEADS]
        config = {name: settings[key] for key, name in self.keys.items()}
        config["head_dim"] = size
        config["rope_parameters"] = gguf_rope.parameters_for(settings)
        return config | self.assumed


class WindowedGguf(GgufLayout):
    """A family in which one of every so many layers sees the whole text.

    The others have a sliding window, and a RoPE of their own that is not scaled.
    """

    def rope_settings(self, config: Any) -> Metadata:
        size = head_size(config)
        sliding_rope = gguf_rope.settings_for(config, size, ("default",), layer_type=SLIDING)
        full_rope = gguf_rope.settings_for(config, size, self.ropes, layer_type=FULL)
        return full_rope | {
            WINDOW: config.sliding_window if SLIDING in config.layer_types else 0,
            PERIOD: period_of(config),
            LOCAL_BASE: sliding_rope["rope.freq_base"],
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        sliding_rope = {
            "rope_type": "default",
            "rope_theta": settings.get(LOCAL_BASE, settings["rope.freq_base"]),
        }
        window = settings[WINDOW]
        period = settings[PERIOD] if window else 1  # without a window, every layer is a full one
        return config | {
            "sliding_window": window or settings["context_length"],
            "layer_types": periodic(settings, period),
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding_rope},
        }


class HybridGguf(GgufLayout):
    """A family in which most layers have a convolution or a Mamba in place of attention.

    A file tells those layers by their having no key-value heads.
    """

    other = LINEAR  # the type of the layers without attention

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        heads = [config.num_key_value_heads if kind == FULL else 0 for kind in config.layer_types]
        return super().settings(config, shapes) | {KV_HEADS: heads}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        heads = settings[KV_HEADS]
        layers = [FULL if count else self.other for count in heads]
        return super().config(settings, shapes) | {
            "num_key_value_heads": max(heads),
            "layer_types": layers,
        }


def mamba(module: str, kernel: int, groups: int) -> Places:
    """Returns the places of a Mamba block's weights."""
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
