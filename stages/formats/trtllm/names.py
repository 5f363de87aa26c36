"""What rank files call the store's modules."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.ranks import Rank
from stages.models.model import Model
from stages.models.sharding import Sharding
from stages.models.table import StoredTensor

_TABLES = ("*vocab_embedding", "*position_embedding", "*block_embedding")
FLOAT_BY_DEFAULT = ("*lm_head", "*router", *_TABLES, "*shared_expert_gate")
KV_SCALE = "attention.kv_cache_scaling_factor"
DRAFTER = "drafter."

# The head follows the embedding, so that a tied table is read once and not held.
_OUTER = {
    "embedding": "transformer.vocab_embedding",
    "head": "lm_head",
    "positions": "transformer.position_embedding",
    "norm": "transformer.ln_f",
}
_ATTENTION = {
    "input_layernorm": "attention_norm",
    "attention.qkv": "q k v",
    "attention.q_layernorm": "q_norm",
    "attention.k_layernorm": "k_norm",
    "attention.dense": "out",
    "post_layernorm": "mlp_norm",
}


def quantized_as(stored: StoredTensor) -> str:
    """The name that exclude_modules is matched against."""
    return stored.name.rpartition(".")[0] if stored.experts else stored.name


def layer_name(local: int) -> str:
    return f"transformer.layers.{local}"


def rank_file_tensors(model: Model, sharding: Sharding, rank: Rank) -> Iterator[StoredTensor]:
    """The weights of a rank's file, each with those of the store that it holds a share of."""
    spec, parts = model.spec, model.table.by_part
    for role, name in _OUTER.items():
        if spec.has(role) and rank.pp == (
            sharding.layout.pp - 1 if role in ("norm", "head") else 0
        ):
            yield StoredTensor(f"{name}.weight", (tuple(parts[None, role]),))
    if spec.experts:  # here the activated half comes second
        mlp = {"mlp.router": "router", "mlp.fc": "up gate", "mlp.proj": "down"}
    else:  # fc is the activated projection, which Hugging Face calls the gate
        mlp = ({"mlp.fc": "gate", "mlp.gate": "up"} if spec.gated else {"mlp.fc": "up"}) | {
            "mlp.proj": "down"
        }
    for local, layer in enumerate(sharding.layers(spec, rank)):
        for name, words in (_ATTENTION | mlp).items():
            if spec.has((roles := words.split())[0]):
                groups = tuple(zip(*(parts[layer, role] for role in roles), strict=True))
                if is_stacked := groups[0][0].kind == "expert":
                    groups = tuple(groups[expert] for expert in sharding.experts(spec, rank))
                yield StoredTensor(
                    f"{layer_name(local)}.{name}.weight",
                    groups,
                    experts="stacked" if is_stacked else None,
                )
