"""A rank checkpoint's config.json, from a Spec and back."""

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
_QKV, _NORMS = ("q", "k", "v"), ("attention_norm", "mlp_norm", "norm")


@dataclass(frozen=True)
class EngineClass:
    """What one of TensorRT-LLM's model classes reads, and what it takes for granted."""

    biases: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"attn_bias": (*_QKV, "out"), "mlp_bias": MLP}
    )
    fixed: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent keys
    norm: str = "rms"
    gated: bool = True
    qk_norm: bool = False
    multipliers: bool = False
    clips: bool = False
    drafter: str | None = None  # the class that adds a ReDrafter head to it


def _qwen(kind: str) -> EngineClass:
    biases, fixed = {"attn_bias": _QKV, "mlp_bias": MLP}, {"qwen_type": kind, "seq_length": 8192}
    return EngineClass(
        biases, fixed, {"attn_bias": True}, qk_norm=kind == "qwen3", drafter="ReDrafterForQWenLM"
    )


_GPT = EngineClass(
    {"bias": (*_QKV, "out", "up", "down", *_NORMS)},
    {"gpt_variant": "gpt2"},
    {"bias": True},
    "layer",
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
    "DbrxForCausalLM": EngineClass({}, defaults={"rotary_base": 5e5}, norm="layer", clips=True),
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
    return str(config.get("base_model_architecture") or config["architecture"])


def model_keys(spec: Spec, name: str) -> dict[str, Any]:
    engine = engine_class(name)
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
        "hidden_act": {"silu": "swiglu", "gelu": "geglu"}.get(spec.activation)
        if spec.experts
        else spec.activation,
        "dense_context_fmha": False,
        **engine.fixed,
        **{key: roles[0] in spec.biased for key, roles in engine.biases.items()},
    }
    if engine.qk_norm or spec.head_size * spec.heads != spec.hidden:
        config["head_size"] = spec.head_size
    if spec.rope_theta:
        config |= {"rotary_base": spec.rope_theta, "rotary_scaling": spec.rope_scaling}
    if spec.experts:
        mode = {1: 1, None: 0}.get(spec.router_norm)  # type: ignore[arg-type]
        config["moe"] = {
            "num_experts": spec.experts,
            "top_k": spec.top_k,
            "normalization_mode": mode,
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
    _refuse_the_unsaid(spec, config)
    return config


def _score_factor(spec: Spec) -> float:
    """The engine divides scores by sqrt(head size) whatever this is."""
    return spec.attention_scale * math.sqrt(spec.head_size) if spec.attention_scale else 1.0


def _refuse_the_unsaid(spec: Spec, config: dict[str, Any]) -> None:
    said = spec_of(config | {"hidden_act": config["hidden_act"] or "?"})
    fields = (
        "activation",
        "gated",
        "norm",
        "qk_norm",
        "clip_qkv",
        "embedding_multiplier",
        "residual_multiplier",
    )
    lost = [name for name in fields if getattr(said, name) != getattr(spec, name)] + list(
        spec.oddities
    )
    differs = {
        "biases": set(said.biased) != set(spec.biased),
        "attention scale": not math.isclose(_score_factor(said), _score_factor(spec)),
        "logits scale": not math.isclose(said.logits_divisor, spec.logits_divisor),
    }
    lost += [name for name, is_lost in differs.items() if is_lost]
    if lost:
        raise UserError(
            f"TensorRT-LLM's {config['architecture']} cannot say this model's {listed(lost, 'and')}. "
            "Use another export."
        )


def departures(config: Mapping[str, Any], spec: Spec) -> tuple[str, ...]:
    """Where the model that the engine builds from the config is not the one that `spec` describes."""
    built, meant = asdict(spec_of(config)), asdict(spec)
    unsaid = [
        "tied",
        "sliding_window",
        "oddities",
        "biased",
        "attention_scale",
        *["router_norm"] * (not spec.experts),
    ]
    differing = [
        name for name in meant if name not in unsaid and not _same(built[name], meant[name])
    ]
    differing += (
        []
        if math.isclose(_score_factor(spec_of(config)), _score_factor(spec))
        else ["attention_multiplier"]
    )
    options = {"rope_scaling": "rotary_scaling", "router_norm": "moe_renorm_mode"}
    return tuple(options.get(name, name) for name in differing)


def _same(first: Any, second: Any) -> bool:
    return (
        math.isclose(first, second)
        if type(first) is type(second) is float
        else bool(first == second)
    )


def check_options(config: Mapping[str, Any]) -> None:
    if config.get("moe") and config["moe"].get("normalization_mode", 1) is None:
        raise UserError(
            "TensorRT-LLM has no equivalent of this router's norm. To accept another, set export.moe_renorm_mode."
        )
    if scaling := config.get("rotary_scaling"):
        factor = scaling.get("factor", 1)
        if rotary_type(config) not in _ROTARY or type(factor) not in (int, float) or factor < 1:
            raise UserError(
                f"Rotary scaling needs a type, one of {listed(_ROTARY)}, and a factor of 1 or more, not {scaling}."
            )


def rotary_type(config: Mapping[str, Any]) -> str | None:
    scaling = config.get("rotary_scaling") or {}
    kind: str | None = scaling.get("type") or scaling.get("rope_type")
    return kind


def sharding_keys(sharding: Sharding) -> dict[str, Any]:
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
    mapping = config.get("mapping") or {}
    tp, pp, moe_ep = (
        mapping.get("tp_size", 1),
        mapping.get("pp_size", 1),
        max(mapping.get("moe_ep_size", 1), 1),
    )
    moe_tp = mapping["moe_tp_size"] if mapping.get("moe_tp_size", 0) > 0 else tp // moe_ep
    whole = all(type(size) is int and 0 < size <= 1024 for size in (tp, pp, moe_tp, moe_ep))
    if not whole or moe_tp * moe_ep != tp or mapping.get("world_size", tp * pp) != tp * pp:
        raise ValueError(f"the sizes in its mapping do not fit each other: {mapping}")
    split: Any = (
        ("vocab", "hidden")[config.get("embedding_sharding_dim", 0)]
        if config.get("use_parallel_embedding")
        else None
    )
    return Sharding(Layout(tp, pp, moe_tp, moe_ep), split)


def spec_of(config: Mapping[str, Any]) -> Spec:
    """The model that the engine would build."""
    engine = engine_class(class_name(config))
    config = {
        **engine.defaults,
        **{key: value for key, value in config.items() if value is not None},
    }
    hidden, heads, moe = (
        config["hidden_size"],
        config["num_attention_heads"],
        config.get("moe") or {},
    )
    head_size, activation = (
        config.get("head_size", hidden // heads),
        config.get("hidden_act", "gelu"),
    )
    has_rope = config.get("position_embedding_type", "learned_absolute") != "learned_absolute"
    factors = config if engine.multipliers else {}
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
        biased=tuple(
            role for key, roles in engine.biases.items() if config.get(key) for role in roles
        ),
        qk_norm=engine.qk_norm,
        rope_theta=config.get("rotary_base", 1e4) if has_rope else None,
        rope_scaling=config.get("rotary_scaling"),
        clip_qkv=config.get("clip_qkv") if engine.clips else None,
        embedding_multiplier=factors.get("embedding_multiplier", 1.0),
        residual_multiplier=factors.get("residual_multiplier", 1.0),
        attention_scale=factors.get("attention_multiplier", 0) / math.sqrt(head_size) or None,
        logits_divisor=1 / factors.get("output_multiplier_scale", 1.0),
    )
