"""How a family is declared, and the way between its files' tensors and the store's, in both directions."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pipeline.entry import Entry, concat, stack
from stages.models.spec import MLP, Module, Spec
from stages.numerics.quantized import fuse


@dataclass(frozen=True)
class Stored:
    """A module of the checkpoint. Inside a decoder layer, `name` is relative to the layer."""

    name: str
    roles: str  # separated by spaces, in the order of their rows
    transposed: bool = False  # [inputs, outputs]
    experts: Literal["stacked", "flat"] | None = None  # all in one [E, N, K] or [E*N, K]; else {expert} is in the name
    bare: bool = False  # the tensor's name has no ".weight"
    live: str | None = None  # its name in transformers' module tree, if that differs


@dataclass(frozen=True)
class Place:
    """One module of one checkpoint, and the store's modules that it holds: a row of them for each expert."""

    name: str
    stored: Stored
    groups: tuple[tuple[Module, ...], ...]

    @property
    def modules(self) -> list[Module]:
        return [module for group in self.groups for module in group]

    @property
    def weight(self) -> str:
        return self.name if self.stored.bare else f"{self.name}.weight"

    def matrix_shape(self, spec: Spec) -> tuple[int, ...]:
        """Of one expert's part, outputs first."""
        shapes = [spec.shape(module.role) for module in self.groups[0]]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def shape(self, spec: Spec) -> tuple[int, ...]:
        rows, *rest = self.matrix_shape(spec)[:: -1 if self.stored.transposed else 1]
        return (len(self.groups), rows, *rest) if self.stored.experts == "stacked" else (len(self.groups) * rows, *rest)

    def matrices(self, entry: Entry) -> list[Entry]:
        """A stored weight as one matrix for each expert, outputs first."""
        if self.stored.experts == "stacked":
            entry = entry.reshape(entry.shape[0] * entry.shape[1], entry.shape[2])
        rows = entry.shape[0] // len(self.groups)
        parts = [entry.narrow(0, index * rows, rows) for index in range(len(self.groups))]
        return [part.transpose() for part in parts] if self.stored.transposed else parts

    def joined(self, matrices: Sequence[Entry]) -> Entry:
        """The reverse of `matrices`."""
        parts = [matrix.transpose() if self.stored.transposed else matrix for matrix in matrices]
        return stack(parts) if self.stored.experts == "stacked" else concat(parts)

    def cut(self, matrices: Sequence[Entry], spec: Spec) -> dict[Module, Entry]:
        found = {}
        for group, matrix in zip(self.groups, matrices, strict=True):
            start = 0
            for module in group:
                found[module] = matrix.narrow(0, start, spec.shape(module.role)[0])
                start += spec.shape(module.role)[0]
        return found

    def fused(self, store: Mapping[str, Entry]) -> list[Entry]:
        """The reverse of `cut`."""
        return [fuse([store[module.weight] for module in group], self.name) for group in self.groups]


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

    def places_of(self, spec: Spec, layer: int | None, unstacked: bool = False) -> list[Place]:
        if layer is None:
            present = [stored for stored in self.outside if stored.roles != "positions" or not spec.rope_theta]
            return [Place(stored.name, stored, ((Module(stored.roles),),)) for stored in present]
        declared = list(self.inside)
        if unstacked and self.unstacked:
            declared = [stored for stored in declared if not stored.experts] + list(self.unstacked)
        present_roles = {module.role for module in spec.modules_of(layer)}
        places = []
        for stored in declared:
            roles, name = stored.roles.split(), f"{self.layers}.{layer}.{stored.name}"
            if roles[0] not in present_roles:
                continue
            experts = range(spec.experts) if spec.experts and roles[0] in MLP else [None]
            groups = tuple(tuple(Module(role, layer, expert) for role in roles) for expert in experts)
            if stored.experts:
                places.append(Place(name, stored, groups))
            else:
                places += [Place(name.format(expert=group[0].expert), stored, (group,)) for group in groups]
        return places

    def places(self, spec: Spec, unstacked: Container[int | None] = ()) -> list[Place]:
        """The whole checkpoint. In the layers `unstacked`, experts are stored one by one."""
        inner = [place for layer in range(spec.layers) for place in self.places_of(spec, layer, layer in unstacked)]
        outer = self.places_of(spec, None)
        early = [place for place in outer if place.stored.roles in ("embedding", "positions")]
        return [*early, *inner, *(place for place in outer if place not in early)]
