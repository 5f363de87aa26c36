"""What rank files call the store's modules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.ranks import Rank
from stages.models.sharding import Sharding
from stages.models.spec import PROJECTIONS, Module, Spec

FLOAT_BY_DEFAULT = (
    "*lm_head",
    "*router",
    "*vocab_embedding",
    "*position_embedding",
    "*block_embedding",
    "*shared_expert_gate",
)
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


@dataclass(frozen=True)
class Slot:
    """A module of a rank file, and the store's modules whose rows it holds: one group, or one for each expert."""

    name: str
    groups: tuple[tuple[Module, ...], ...]

    @property
    def first(self) -> Module:
        return self.groups[0][0]

    @property
    def experts(self) -> bool:
        return self.first.expert is not None

    @property
    def projects(self) -> bool:
        return self.first.role in PROJECTIONS

    @property
    def quantized_as(self) -> str:
        """The name that exclude_modules is matched against."""
        return self.name.rpartition(".")[0] if self.experts else self.name


def layer_name(local: int) -> str:
    return f"transformer.layers.{local}"


def slots(spec: Spec, sharding: Sharding, rank: Rank) -> Iterator[Slot]:
    outer = sharding.outer_modules(spec, rank)
    yield from (Slot(name, ((Module(role),),)) for role, name in _OUTER.items() if Module(role) in outer)
    if spec.experts:  # here the activated half comes second
        mlp = {"mlp.router": "router", "mlp.fc": "up gate", "mlp.proj": "down"}
    else:  # fc is the activated projection, which Hugging Face calls the gate
        mlp = ({"mlp.fc": "gate", "mlp.gate": "up"} if spec.gated else {"mlp.fc": "up"}) | {"mlp.proj": "down"}
    for local, layer in enumerate(sharding.layers(spec, rank)):
        for name, words in (_ATTENTION | mlp).items():
            if (roles := words.split())[0] in spec.by_role[layer]:
                groups = tuple(zip(*(spec.by_role[layer][role] for role in roles), strict=True))
                if groups[0][0].expert is not None:
                    groups = tuple(groups[expert] for expert in sharding.experts(spec, rank))
                yield Slot(f"{layer_name(local)}.{name}", groups)
