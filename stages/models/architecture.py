"""How a family is declared, and the module table that follows from a declaration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal

from stages.models.fusion import FUSED
from stages.models.spec import MLP, PROJECTIONS, Module, Spec
from stages.models.table import Attention, Kind, Place, Row, Sizes, Table

_KINDS: dict[str, Kind] = {"embedding": "embedding", "positions": "embedding", "head": "head", "router": "router"}
_FUSED_AS = {part: name for name, parts in FUSED.items() for part in parts}


@dataclass(frozen=True)
class Stored:
    """A module of the checkpoint. Inside a decoder layer, `name` is relative to the layer."""

    name: str
    roles: str  # separated by spaces, in the order of their rows
    transposed: bool = False  # [inputs, outputs]
    experts: Literal["stacked", "flat"] | None = None  # all in one [E, N, K] or [E*N, K]; else {expert} is in the name
    bare: bool = False  # the tensor's name has no ".weight"
    live: str | None = None  # its name in transformers' module tree, if that differs


class Architecture:
    """A family of models. Subclass it, or one of the families, and change what differs."""

    model_type: ClassVar[str]
    served_as: ClassVar[str]  # the model class whose computation it shares, as engines name it
    layers: ClassVar[str]  # the list of decoder layers
    outside: ClassVar[Sequence[Stored]]
    inside: ClassVar[Sequence[Stored]]
    unstacked: ClassVar[Sequence[Stored]] = ()  # the experts' names once quantized, if the float ones are stacked
    ignored: ClassVar[Sequence[str]] = ("*.rotary_emb.inv_freq",)  # buffers that old files hold
    # Within a layer of transformers:
    attention: ClassVar[str] = "self_attn"
    mlp: ClassVar[str] = "mlp"  # with experts, the parent of a module named "experts"

    def spec(self, config: Mapping[str, Any]) -> Spec:
        raise NotImplementedError

    def runnable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config as transformers must be given it to compute what the checkpoint means."""
        return dict(config)


def declared_table(family: Architecture, spec: Spec) -> Table:
    """In the store, the tensors of every declared family have Llama's names."""
    outer = [stored for stored in family.outside if stored.roles != "positions" or not spec.rope_theta]
    early = [stored for stored in outer if stored.roles in ("embedding", "positions")]
    places = list(_places(family, spec, None, early))
    for layer in range(spec.layers):
        places += _places(family, spec, layer, family.inside)
    places += _places(family, spec, None, [stored for stored in outer if stored not in early])
    names = [f"{family.layers}.{layer}.{family.attention}" for layer in range(spec.layers)]
    sizes = Sizes(
        spec.layers, spec.hidden, spec.heads, spec.kv_heads, spec.ffn, spec.experts, spec.vocab, spec.positions
    )
    attention = {layer: Attention(name, name) for layer, name in enumerate(names)}
    return Table(places, sizes, family.layers, spec.tied, attention, family.ignored)


def _places(family: Architecture, spec: Spec, layer: int | None, declared: Sequence[Stored]) -> Iterator[Place]:
    prefix = "" if layer is None else f"{family.layers}.{layer}."
    present = {module.role for module in spec.modules_of(layer)} if layer is not None else None
    live = {role: prefix + (each.live or each.name) for each in declared for role in each.roles.split()}

    @cache
    def row(role: str, expert: int | None) -> Row:
        kind = "expert" if expert is not None else "linear" if role in PROJECTIONS else _KINDS.get(role, "other")
        key = f"{live[role]}.weight" if expert is None else f"{prefix}{family.mlp}.experts"
        reason = "a router" if kind == "router" else None
        weight = Module(role, layer, expert).weight
        return Row(weight, spec.shape(role), kind, key, layer, expert, role, _FUSED_AS.get(role, ""), reason)

    def weights(stored: Stored) -> list[Place]:
        roles, name = stored.roles.split(), prefix + stored.name + ("" if stored.bare else ".weight")
        if present is not None and roles[0] not in present:
            return []
        experts = range(spec.experts) if spec.experts and roles[0] in MLP else [None]
        groups = tuple(tuple(row(role, expert) for role in roles) for expert in experts)
        if not stored.experts:
            return [Place(name.format(expert=group[0].expert), (group,), stored.transposed) for group in groups]
        apart = [place for each in family.unstacked if each.roles.split()[0] in roles for place in weights(each)]
        return [Place(name, groups, stored.transposed, stored.experts, apart=tuple(apart))]

    def bias_of(weight: Row) -> Row:
        key = None if weight.kind == "expert" else f"{weight.module}.bias"
        return Row(weight.bias, weight.shape[:1], "other", key, layer)

    for stored in declared:
        for place in weights(stored):
            yield place
            if place.first.part in spec.biased:
                groups = tuple(tuple(map(bias_of, group)) for group in place.groups)
                yield replace(place, tensor=f"{place.name}.bias", groups=groups, transposed=False, apart=())
