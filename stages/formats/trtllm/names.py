"""What rank files call the store's modules."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.ranks import Rank
from stages.models.model import Model
from stages.models.sharding import Sharding
from stages.models.spec import Spec
from stages.models.table import StoredTensor

_TABLES = ("*vocab_embedding", "*position_embedding", "*block_embedding")
FLOAT_BY_DEFAULT = ("*lm_head", "*router", *_TABLES, "*shared_expert_gate")
KV_SCALE = "attention.kv_cache_scaling_factor"
DRAFTER = "drafter."

# The modules outside the layers, by role.
# The head follows the embedding, so that a tied table is read once and not held.
_OUTER = {
    "embedding": "transformer.vocab_embedding",
    "head": "lm_head",
    "positions": "transformer.position_embedding",
    "norm": "transformer.ln_f",
}
# A layer's modules, each with the roles that it fuses.
_ATTENTION: dict[str, tuple[str, ...]] = {
    "input_layernorm": ("attention_norm",),
    "attention.qkv": ("q", "k", "v"),
    "attention.q_layernorm": ("q_norm",),
    "attention.k_layernorm": ("k_norm",),
    "attention.dense": ("out",),
    "post_layernorm": ("mlp_norm",),
}


def quantized_as(stored: StoredTensor) -> str:
    """Returns the name that exclude_modules is matched against.

    For experts that is the whole MLP's name, so their fc and proj are quantized together.
    """
    return stored.name.rpartition(".")[0] if stored.experts else stored.name


def layer_name(local: int) -> str:
    """Returns a layer's name, from its number within its pipeline stage."""
    return f"transformer.layers.{local}"


def rank_file_tensors(model: Model, sharding: Sharding, rank: Rank) -> Iterator[StoredTensor]:
    """Yields each weight tensor of a rank's file, with the store's weights that are fused in it.

    Those are described whole. `Sharding.share` says which slice of each the rank has.
    """
    spec = model.spec
    by_part = model.table.by_part
    for role, name in _OUTER.items():
        stage = sharding.layout.pp - 1 if role in ("norm", "head") else 0
        if spec.has(role) and rank.pp == stage:
            yield StoredTensor(f"{name}.weight", (tuple(by_part[None, role]),))

    modules = _ATTENTION | _mlp_modules(spec)
    for local, layer in enumerate(sharding.layers(spec, rank)):
        for name, roles in modules.items():
            if not spec.has(roles[0]):
                continue
            tensor = f"{layer_name(local)}.{name}.weight"
            by_role = [by_part[layer, role] for role in roles]
            groups = tuple(zip(*by_role, strict=True))  # one, or one for each expert
            if groups[0][0].kind == "expert":
                rank_groups = tuple(groups[expert] for expert in sharding.experts(spec, rank))
                yield StoredTensor(tensor, rank_groups, experts="stacked")
            else:
                yield StoredTensor(tensor, groups)


def _mlp_modules(spec: Spec) -> dict[str, tuple[str, ...]]:
    """Returns the modules of a layer's MLP, each with the roles that it fuses."""
    if spec.experts:  # an expert's fc has the rows of up first, and then those of the gate
        return {"mlp.router": ("router",), "mlp.fc": ("up", "gate"), "mlp.proj": ("down",)}
    if spec.gated:  # fc is the activated projection, which Hugging Face calls the gate
        return {"mlp.fc": ("gate",), "mlp.gate": ("up",), "mlp.proj": ("down",)}
    return {"mlp.fc": ("up",), "mlp.proj": ("down",)}
