"""The linear layers of a folder, under the names by which its config must list them.

A loader matches those lists against its own modules, whose names are often not the stored ones.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.store import Store
from stages.models.model import encodings_of, model_of
from stages.models.table import Table, WeightInfo
from stages.numerics.quantized import Quantized


@dataclass(frozen=True)
class ListedLinear:
    name: str  # as it is stored
    info: WeightInfo
    weight: Quantized | None  # None if it stays float

    @property
    def names(self) -> list[str]:
        """The stored name and, if it differs, transformers' name.

        For an expert, the second is that of vLLM's module of all the experts.
        """
        loaded_name = self.info.module
        if ".experts." in self.name:
            loaded_name = self.name.partition(".experts.")[0] + ".experts"
        if loaded_name and loaded_name != self.name:
            return [self.name, loaded_name]
        return [self.name]

    @property
    def fused_name(self) -> str | None:
        """The name of the layer that engines fuse it into, if they do and it is no expert."""
        if self.info.fused_as and self.info.kind != "expert":
            return f"{self.name.rpartition('.')[0]}.{self.info.fused_as}"
        return None


def listed_linears(store: Store) -> list[ListedLinear]:
    """Returns every linear layer, in the order of the files."""
    table = model_of(store).table
    linears = []
    for stored in table.stored_with(encodings_of(store)):
        info = stored.first
        if not info.is_linear:
            continue
        weight = store[info.weight]
        quantized = weight if isinstance(weight, Quantized) else None
        if stored.apart:
            # Quantized experts are stored one by one, and loaders know float ones by those names
            # too. So the stack's own name is always listed as float, and the first expert's
            # projection stands for all the experts.
            linears.append(ListedLinear(stored.name, info, None))
            linears.append(ListedLinear(stored.apart[0].name, info, quantized))
        else:
            linears.append(ListedLinear(stored.name, info, quantized))
    # The layers that transformers makes while it loads are float too.
    for key in table.conversions:
        if key.endswith(".weight"):
            info = WeightInfo(weight=key, shape=(), kind="linear", live=key)
            linears.append(ListedLinear(info.name, info, None))
    return linears


def float_names(linears: Iterable[ListedLinear]) -> list[str]:
    """Returns all names of the layers that stay float, each once."""
    names = []
    for linear in linears:
        if not linear.weight:
            names += linear.names
    return list(dict.fromkeys(names))


def experts_pattern(table: Table, info: WeightInfo) -> str:
    """Returns a pattern for the module of a layer's experts and for each of their projections.

    It matches whatever a loader calls the modules around them.
    """
    layers_word = table.layers.rpartition(".")[2]
    return rf"(.*\.)?{layers_word}\.{info.layer}\.(.*\.)?experts(\..*)?$"


def outside_patterns(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    """Returns patterns for all that is in a float tower or drafting head.

    They match whatever a loader puts before or after its name.
    """
    return [rf"(.*\.)?{re.escape(root)}\." for root in outside_roots(table, linears)]


def outside_roots(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    """Returns a word, such as "vision_tower", for each float tower or drafting head.

    It is the first word of that part's name that no layer of the language model has.
    """
    inside_words = set()
    for linear in linears:
        if linear.weight or linear.info.layer is not None:
            inside_words.update(linear.name.split("."))

    roots = []
    for stored in table.stored:
        if stored.first.layer is not None or not stored.first.float_reason:
            continue
        for word in stored.name.split(".")[:-1]:
            if word not in inside_words and not word.isdigit():
                roots.append(word)
                break

    # A drafting layer that is stored as one more layer has no word of its own.
    # SGLang calls it "decoder".
    drafter_prefix = f"{table.layers}.{table.sizes.layers}."
    drafting = [linear for linear in linears if linear.name.startswith(drafter_prefix)]
    has_float_drafter = drafting and not any(linear.weight for linear in drafting)
    if has_float_drafter and "decoder" not in inside_words:
        roots.append("decoder")
    return [root for root in dict.fromkeys(roots) if root]
