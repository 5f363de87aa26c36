"""Makes a rank checkpoint's config.json from a Spec, and a Spec from that config.

A `Spec` says what a model computes, in terms that no family owns. To find what the engine would
compute differently, the config is turned back into a Spec, and the two are compared.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline.errors import UserError, listed
from pipeline.ranks import Layout
from stages.models.sharding import Sharding
from stages.models.spec import MLP, Spec

_ROTARY = ("linear", "dynamic", "longrope", "llama3", "yarn")
_QKV = ("q", "k", "v")
_NORMS = ("attention_norm", "mlp_norm", "norm")
_MOST_RANKS = 1024  # along any one axis of a mapping


@dataclass(frozen=True)
class EngineClass:
    """What one of TensorRT-LLM's model classes reads, and what it takes for granted."""

    # Each key of the config that turns biases on, and the roles that get them.
    biases: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"attn_bias": (*_QKV, "out"), "mlp_bias": MLP}
    )
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keys that we always write
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent keys
    norm: str = "rms"
    gated: bool = True
    qk_norm: bool = False
    multipliers: bool = False  # it reads Granite's four multipliers
    clips: bool = False  # it reads clip_qkv
    drafter: str | None = None  # the class that adds a ReDrafter head to it


def _qwen(kind: str) -> EngineClass:
    return EngineClass(
        biases={"attn_bias": _QKV, "mlp_bias": MLP},
        fixed={"qwen_type": kind, "seq_length": 8192},
        defaults={"attn_bias": True},
        qk_norm=kind == "qwen3",
        drafter="ReDrafterForQWenLM",
    )


_GPT = EngineClass(
    biases={"bias": (*_QKV, "out", "up", "down", *_NORMS)},
    fixed={"gpt_variant": "gpt2"},
    defaults={"bias": True},
    norm="layer",
    gated=False,
)
CLASSES = {
    "LlamaForCausalLM": EngineClass(drafter="ReDrafterForLLaMALM"),
    "MistralForCausalLM": EngineClass(drafter="ReDrafterForLLaMALM"),
    "MixtralForCausalLM": EngineClass(),
    "GraniteForCausalLM": EngineClass(multipliers=True),
    "GraniteMoeForCausalLM": EngineClass(multipliers=True),
    "Qwen2ForCausalLM": _qwen("qwen2"),
    "Qwen3ForCausalLM": _qwen("qwen3"),
    "DbrxForCausalLM": EngineClass(
        biases={}, defaults={"rotary_base": 5e5}, norm="layer", clips=True
    ),
    "GPT2LMHeadModel": _GPT,
    "GPTForCausalLM": _GPT,
}


def engine_class(name: str) -> EngineClass:
    if name not in CLASSES:
        raise UserError(
            f"Rank files cannot describe a {name}. They can describe {listed(CLASSES, limit=20)}."
        )
    return CLASSES[name]


def class_name(config: Mapping[str, Any]) -> str:
    """Returns the engine's class for the model or, if it has a drafter, for its base."""
    return str(config.get("base_model_architecture") or config["architecture"])


def model_keys(spec: Spec, name: str) -> dict[str, Any]:
    """Returns the keys that describe the model to the engine's class of that name."""
    engine = engine_class(name)
    activation: str | None = spec.activation
    if spec.experts:  # their activation's name says that they are gated
        activation = {"silu": "swiglu", "gelu": "geglu"}.get(spec.activation)
    config: dict[str, Any] = {
        "architecture": name,
        "logits_dtype": "float32",
        "vocab_size": spec.vocab,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.ffn,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "max_position_embeddings": spec.positions,
        "norm_epsilon": spec.norm_eps,
        "position_embedding_type": "rope_gpt_neox" if spec.rope_theta else "learned_absolute",
        "hidden_act": activation,
        "dense_context_fmha": False,
        **engine.fixed,
    }
    for key, roles in engine.biases.items():
        config[key] = roles[0] in spec.biased
    if engine.qk_norm or spec.head_size * spec.heads != spec.hidden:
        config["head_size"] = spec.head_size
    if spec.rope_theta:
        config |= {"rotary_base": spec.rope_theta, "rotary_scaling": spec.rope_scaling}
    if spec.experts:
        config["moe"] = {
            "num_experts": spec.experts,
            "top_k": spec.top_k,
            "normalization_mode": _normalization_mode(spec),
        }
    if engine.clips:
        config["clip_qkv"] = spec.clip_qkv
    if engine.multipliers:
        config |= {
            "embedding_multiplier": spec.embedding_multiplier,
            "residual_multiplier": spec.residual_multiplier,
            "attention_multiplier": _score_factor(spec),
            "output_multiplier_scale": 1 / spec.logits_divisor,
        }
    _refuse_what_is_lost(spec, config)
    return config


def _normalization_mode(spec: Spec) -> int | None:
    """Returns the engine's number for how the chosen experts' weights are normalized.

    It is None for a norm that the engine lacks. `check_options` refuses that, unless
    export.moe_renorm_mode has replaced it.
    """
    if spec.router_norm is None:
        return 0
    if spec.router_norm == 1:  # the chosen experts' weights sum to 1
        return 1
    return None


def _score_factor(spec: Spec) -> float:
    """Returns the factor on attention scores, besides the engine's own 1 / sqrt(head size)."""
    if not spec.attention_scale:
        return 1.0
    return spec.attention_scale * math.sqrt(spec.head_size)


def _refuse_what_is_lost(spec: Spec, config: dict[str, Any]) -> None:
    """Refuses a model that the engine would not build again from the config."""
    # hidden_act is None if the engine has no gated form of the experts' activation. `spec_of`
    # would read None as gelu, so "?" stands in, which matches no activation.
    built = spec_of(config | {"hidden_act": config["hidden_act"] or "?"})
    fields = (
        "activation",
        "gated",
        "norm",
        "qk_norm",
        "clip_qkv",
        "embedding_multiplier",
        "residual_multiplier",
    )
    lost = [name for name in fields if getattr(built, name) != getattr(spec, name)]
    lost += spec.oddities
    if set(built.biased) != set(spec.biased):
        lost.append("biases")
    if not math.isclose(_score_factor(built), _score_factor(spec)):
        lost.append("attention scale")
    if not math.isclose(built.logits_divisor, spec.logits_divisor):
        lost.append("logits scale")
    if lost:
        raise UserError(
            f"TensorRT-LLM's {config['architecture']} cannot say this model's "
            f"{listed(lost, 'and')}. Use another export."
        )


def departures(config: Mapping[str, Any], spec: Spec) -> tuple[str, ...]:
    """Names what differs between `spec` and the model that the engine builds from the config."""
    built = spec_of(config)
    skipped = {"tied", "sliding_window", "oddities", "biased", "attention_scale"}
    if not spec.experts:
        skipped.add("router_norm")
    option_names = {"rope_scaling": "rotary_scaling", "router_norm": "moe_renorm_mode"}

    built_fields = asdict(built)
    differing = []
    for name, meant in asdict(spec).items():
        if name not in skipped and not _same(built_fields[name], meant):
            differing.append(option_names.get(name, name))
    if not math.isclose(_score_factor(built), _score_factor(spec)):
        differing.append("attention_multiplier")
    return tuple(differing)


def _same(first: Any, second: Any) -> bool:
    if type(first) is float and type(second) is float:
        return math.isclose(first, second)
    return bool(first == second)


def check_options(config: Mapping[str, Any]) -> None:
    """Refuses a router's norm or a rotary scaling that the engine does not have."""
    moe = config.get("moe")
    if moe and moe.get("normalization_mode", 1) is None:
        raise UserError(
            "TensorRT-LLM has no equivalent of this router's norm. "
            "To accept another, set export.moe_renorm_mode."
        )
    if scaling := config.get("rotary_scaling"):
        factor = scaling.get("factor", 1)
        if rotary_type(config) not in _ROTARY or type(factor) not in (int, float) or factor < 1:
            raise UserError(
                f"Rotary scaling needs a type, one of {listed(_ROTARY)}, "
                f"and a factor of 1 or more, not {scaling}."
            )


def rotary_type(config: Mapping[str, Any]) -> str | None:
    scaling = config.get("rotary_scaling") or {}
    kind: str | None = scaling.get("type") or scaling.get("rope_type")
    return kind


def sharding_keys(sharding: Sharding) -> dict[str, Any]:
    """Returns the keys that say how the model is split across ranks."""
    layout = sharding.layout
    sizes = {
        "tp_size": layout.tp,
        "pp_size": layout.pp,
        "moe_tp_size": layout.moe_tp,
        "moe_ep_size": layout.moe_ep,
    }
    return {
        "mapping": {"world_size": layout.tp * layout.pp, **sizes},
        "use_parallel_embedding": sharding.embedding is not None,
        "embedding_sharding_dim": int(sharding.embedding == "hidden"),
    }


def sharding_of(config: Mapping[str, Any]) -> Sharding:
    """Reverses `sharding_keys`."""
    mapping = config.get("mapping") or {}
    tp = mapping.get("tp_size", 1)
    pp = mapping.get("pp_size", 1)
    # The sizes for experts are not set if they are below 1.
    moe_ep = max(mapping.get("moe_ep_size", 1), 1)
    has_moe_tp = mapping.get("moe_tp_size", 0) > 0
    moe_tp = mapping["moe_tp_size"] if has_moe_tp else tp // moe_ep
    sizes = (tp, pp, moe_tp, moe_ep)
    are_counts = all(type(size) is int and 0 < size <= _MOST_RANKS for size in sizes)
    if not are_counts or moe_tp * moe_ep != tp or mapping.get("world_size", tp * pp) != tp * pp:
        raise ValueError(f"the sizes in its mapping do not fit each other: {mapping}")

    embedding: Any = None
    if config.get("use_parallel_embedding"):
        axes = ("vocab", "hidden")
        embedding = axes[config.get("embedding_sharding_dim", 0)]
    return Sharding(Layout(tp, pp, moe_tp, moe_ep), embedding)


def spec_of(config: Mapping[str, Any]) -> Spec:
    """Returns the model that the engine would build from the config."""
    engine = engine_class(class_name(config))
    stated = {key: value for key, value in config.items() if value is not None}
    config = {**engine.defaults, **stated}

    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_size", hidden // heads)
    moe = config.get("moe") or {}
    activation = config.get("hidden_act", "gelu")
    has_rope = config.get("position_embedding_type", "learned_absolute") != "learned_absolute"
    multipliers = config if engine.multipliers else {}
    biased: list[str] = []
    for key, roles in engine.biases.items():
        if config.get(key):
            biased += roles

    return Spec(
        hidden=hidden,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        ffn=config.get("intermediate_size", 4 * hidden),
        vocab=config["vocab_size"],
        positions=config.get("max_position_embeddings", 2048),
        experts=moe.get("num_experts", 0),
        top_k=moe.get("top_k", 0),
        router_norm=1.0 if moe.get("normalization_mode", 1) else None,
        activation={"swiglu": "silu", "geglu": "gelu"}.get(activation, activation),
        gated=engine.gated,
        norm=engine.norm,  # type: ignore[arg-type]
        norm_eps=config.get("norm_epsilon", 1e-5),
        biased=tuple(biased),
        qk_norm=engine.qk_norm,
        rope_theta=config.get("rotary_base", 1e4) if has_rope else None,
        rope_scaling=config.get("rotary_scaling"),
        clip_qkv=config.get("clip_qkv") if engine.clips else None,
        embedding_multiplier=multipliers.get("embedding_multiplier", 1.0),
        residual_multiplier=multipliers.get("residual_multiplier", 1.0),
        attention_scale=multipliers.get("attention_multiplier", 0) / math.sqrt(head_size) or None,
        logits_divisor=1 / multipliers.get("output_multiplier_scale", 1.0),
    )
