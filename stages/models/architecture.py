"""How a family is declared, and the module table that follows from a declaration.

A *role* says what a weight does, such as `q`, `down` or `mlp_norm`. `spec.py` lists them. A
declaration names the checkpoint's module for each role. It lists every module that the family may
have, and `Spec.has` says which of them one model has.
"""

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


@dataclass(frozen=True)
class Stored:
    """A module of the checkpoint. Inside a decoder layer, `name` is relative to the layer."""

    name: str
    roles: str  # separated by spaces, in the order of their rows
    transposed: bool = False  # [inputs, outputs]
    # How one tensor holds all E experts, each of N outputs and K inputs: stacked is [E, N, K], and
    # flat is [E*N, K]. With None, each expert has a tensor, and `name` has {expert} in it.
    experts: Literal["stacked", "flat"] | None = None
    bare: bool = False  # the tensor's name has no ".weight"
    live: str | None = None  # its name in transformers' module tree, if that differs


class Architecture:
    """A family of models. Subclass it, or one of the families, and change what differs."""

    model_type: ClassVar[str]
    served_as: ClassVar[str]  # the model class whose computation it shares, as engines name it
    layers: ClassVar[str]  # the list of decoder layers
    outside: ClassVar[Sequence[Stored]]  # the modules outside those layers
    inside: ClassVar[Sequence[Stored]]  # the modules of each layer
    # The experts' names once quantized, if the float ones are stacked.
    unstacked: ClassVar[Sequence[Stored]] = ()
    ignored: ClassVar[Sequence[str]] = ("*.rotary_emb.inv_freq",)  # globs of old files' buffers
    # The names of two modules within a decoder layer of transformers:
    attention: ClassVar[str] = "self_attn"
    mlp: ClassVar[str] = "mlp"  # with experts, the parent of a module named "experts"

    def spec(self, config: Mapping[str, Any]) -> Spec:
        """Reads from a config.json what the model computes."""
        raise NotImplementedError

    def runnable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config as transformers must be given it to compute what the checkpoint means."""
        return dict(config)


def declared_table(family: Architecture, spec: Spec) -> Table:
    """Makes a declared model's table. In the store, every such family has Llama's tensor names."""
    before = [module for module in family.outside if module.roles in ("embedding", "positions")]
    after = [module for module in family.outside if module not in before]
    stored_tensors = list(_stored(family, spec, None, before))
    attention = {}
    for layer in range(spec.layers):
        stored_tensors += _stored(family, spec, layer, family.inside)
        name = f"{family.layers}.{layer}.{family.attention}"
        attention[layer] = Attention(stored=name, live=name)
    stored_tensors += _stored(family, spec, None, after)
    return Table(stored_tensors, spec, family.layers, spec.tied, attention, family.ignored)


def _kind_of(role: str, expert: int | None) -> Kind:
    if expert is not None:
        return "expert"
    if role in PROJECTIONS:
        return "linear"
    return _KINDS.get(role, "other")


def _fused_as(role: str) -> str:
    """What engines call the fused set that the role is in, if it is in one."""
    for name, roles in FUSED.items():
        if role in roles:
            return name
    return ""


def _bias_of(stored: StoredTensor) -> StoredTensor:
    """The tensor that holds the biases of a stored tensor's weights."""

    def bias_info(weight: WeightInfo) -> WeightInfo:
        key = None if weight.kind == "expert" else f"{weight.module}.bias"
        return WeightInfo(weight.bias, weight.shape[:1], live=key, layer=weight.layer)

    groups = tuple(tuple(map(bias_info, group)) for group in stored.groups)
    return replace(stored, tensor=f"{stored.name}.bias", groups=groups, transposed=False, apart=())


def _stored(
    family: Architecture, spec: Spec, layer: int | None, modules: Sequence[Stored]
) -> Iterator[StoredTensor]:
    """Yields the tensors of those modules in one layer or, with None, outside the layers."""
    prefix = "" if layer is None else f"{family.layers}.{layer}."
    experts_module = f"{prefix}{family.mlp}.experts"
    live_modules = {}  # by role
    for module in modules:
        for role in module.roles.split():
            live_modules[role] = prefix + (module.live or module.name)

    @cache  # stacked experts and the same ones apart must share their WeightInfo objects
    def info(role: str, expert: int | None) -> WeightInfo:
        kind = _kind_of(role, expert)
        key = f"{live_modules[role]}.weight" if expert is None else experts_module
        return WeightInfo(
            weight=store_name(role, layer, expert),
            shape=spec.shape(role),
            kind=kind,
            live=key,
            layer=layer,
            expert=expert,
            part=role,
            fused_as=_fused_as(role),
            float_reason="a router" if kind == "router" else None,
        )

    def weights(declared: Stored) -> list[StoredTensor]:
        roles = declared.roles.split()
        if not spec.has(roles[0]):
            return []
        suffix = "" if declared.bare else ".weight"
        name = prefix + declared.name + suffix
        has_experts = spec.experts and roles[0] in MLP
        experts = range(spec.experts) if has_experts else [None]
        groups = []
        for expert in experts:
            groups.append(tuple(info(role, expert) for role in roles))
        if not declared.experts:
            return [
                StoredTensor(name.format(expert=group[0].expert), (group,), declared.transposed)
                for group in groups
            ]
        # The tensors that these experts become once they are quantized.
        apart = []
        for unstacked in family.unstacked:
            if unstacked.roles.split()[0] in roles:
                apart += weights(unstacked)
        stacked = StoredTensor(
            name, tuple(groups), declared.transposed, declared.experts, apart=tuple(apart)
        )
        return [stacked]

    for declared in modules:
        for stored in weights(declared):
            yield stored
            if stored.first.part in spec.biased:
                yield _bias_of(stored)
