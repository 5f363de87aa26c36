"""How a family is declared, and the module table that follows from a declaration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal

from stages.models.fusion import FUSED
from stages.models.spec import MLP, PROJECTIONS, Spec, store_name
from stages.models.table import Attention, Kind, StoredTensor, Table, WeightInfo

_KINDS: dict[str, Kind] = {
    "embedding": "embedding",
    "positions": "embedding",
    "head": "head",
    "router": "router",
}
_FUSED_AS = {part: name for name, parts in FUSED.items() for part in parts}


@dataclass(frozen=True)
class Stored:
    """A module of the checkpoint. Inside a decoder layer, `name` is relative to the layer."""

    name: str
    roles: str  # separated by spaces, in the order of their rows
    transposed: bool = False  # [inputs, outputs]
    experts: Literal["stacked", "flat"] | None = (
        None  # all in one [E, N, K] or [E*N, K]; else {expert} is in the name
    )
    bare: bool = False  # the tensor's name has no ".weight"
    live: str | None = None  # its name in transformers' module tree, if that differs


class Architecture:
    """A family of models. Subclass it, or one of the families, and change what differs."""

    model_type: ClassVar[str]
    served_as: ClassVar[str]  # the model class whose computation it shares, as engines name it
    layers: ClassVar[str]  # the list of decoder layers
    outside: ClassVar[Sequence[Stored]]
    inside: ClassVar[Sequence[Stored]]
    unstacked: ClassVar[
        Sequence[Stored]
    ] = ()  # the experts' names once quantized, if the float ones are stacked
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
    early = [each for each in family.outside if each.roles in ("embedding", "positions")]
    stored_tensors = list(_stored(family, spec, None, early))
    for layer in range(spec.layers):
        stored_tensors += _stored(family, spec, layer, family.inside)
    stored_tensors += _stored(
        family, spec, None, [each for each in family.outside if each not in early]
    )
    names = [f"{family.layers}.{layer}.{family.attention}" for layer in range(spec.layers)]
    attention = {layer: Attention(name, name) for layer, name in enumerate(names)}
    return Table(stored_tensors, spec, family.layers, spec.tied, attention, family.ignored)


def _stored(
    family: Architecture, spec: Spec, layer: int | None, modules: Sequence[Stored]
) -> Iterator[StoredTensor]:
    prefix = "" if layer is None else f"{family.layers}.{layer}."
    live = {
        role: prefix + (each.live or each.name) for each in modules for role in each.roles.split()
    }

    @cache
    def info(role: str, expert: int | None) -> WeightInfo:
        kind = (
            "expert"
            if expert is not None
            else "linear"
            if role in PROJECTIONS
            else _KINDS.get(role, "other")
        )
        key = f"{live[role]}.weight" if expert is None else f"{prefix}{family.mlp}.experts"
        reason = "a router" if kind == "router" else None
        weight = store_name(role, layer, expert)
        return WeightInfo(
            weight,
            spec.shape(role),
            kind,
            key,
            layer,
            expert,
            role,
            _FUSED_AS.get(role, ""),
            reason,
        )

    def weights(declared: Stored) -> list[StoredTensor]:
        roles, name = (
            declared.roles.split(),
            prefix + declared.name + ("" if declared.bare else ".weight"),
        )
        if not spec.has(roles[0]):
            return []
        experts = range(spec.experts) if spec.experts and roles[0] in MLP else [None]
        groups = tuple(tuple(info(role, expert) for role in roles) for expert in experts)
        if not declared.experts:
            return [
                StoredTensor(name.format(expert=group[0].expert), (group,), declared.transposed)
                for group in groups
            ]
        apart = [
            stored
            for each in family.unstacked
            if each.roles.split()[0] in roles
            for stored in weights(each)
        ]
        return [
            StoredTensor(name, groups, declared.transposed, declared.experts, apart=tuple(apart))
        ]

    def bias_of(weight: WeightInfo) -> WeightInfo:
        key = None if weight.kind == "expert" else f"{weight.module}.bias"
        return WeightInfo(weight.bias, weight.shape[:1], "other", key, layer)

    for declared in modules:
        for stored in weights(declared):
            yield stored
            if stored.first.part in spec.biased:
                groups = tuple(tuple(map(bias_of, group)) for group in stored.groups)
                yield replace(
                    stored, tensor=f"{stored.name}.bias", groups=groups, transposed=False, apart=()
                )
