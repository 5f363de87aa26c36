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
        """The stored name and transformers' name. For an expert, the second is vLLM's module of all the experts."""
        other = (
            self.name.partition(".experts.")[0] + ".experts"
            if ".experts." in self.name
            else self.info.module
        )
        return list(dict.fromkeys([self.name, other or self.name]))

    @property
    def fused_name(self) -> str | None:
        if self.info.fused_as and self.info.kind != "expert":
            return f"{self.name.rpartition('.')[0]}.{self.info.fused_as}"
        return None


def listed_linears(store: Store) -> list[ListedLinear]:
    table, found = model_of(store).table, []
    for stored in table.stored_with(encodings_of(store)):
        if (info := stored.first).is_linear:
            weight = store[info.weight]
            # Loaders know stacked experts by the names that they would have if they were quantized.
            name = stored.apart[0].name if stored.apart else stored.name
            found += [ListedLinear(stored.name, info, None)] if stored.apart else []
            found.append(
                ListedLinear(name, info, weight if isinstance(weight, Quantized) else None)
            )
    converted = (
        WeightInfo(key, (), "linear", key) for key in table.conversions if key.endswith(".weight")
    )
    return found + [ListedLinear(info.name, info, None) for info in converted]


def float_names(linears: Iterable[ListedLinear]) -> list[str]:
    return list(dict.fromkeys(name for each in linears if not each.weight for name in each.names))


def experts_pattern(table: Table, info: WeightInfo) -> str:
    """Matches the module of a layer's experts and each of their projections, whatever a loader calls the rest."""
    return rf"(.*\.)?{table.layers.rpartition('.')[2]}\.{info.layer}\.(.*\.)?experts(\..*)?$"


def outside_patterns(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    """Match all that is in a float tower or drafting head, whatever a loader puts before or after its name."""
    return [rf"(.*\.)?{re.escape(root)}\." for root in outside_roots(table, linears)]


def outside_roots(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    """For each such part of the model, the first word of its name that no layer of the language model has."""
    inside = {
        word
        for each in linears
        if each.weight or each.info.layer is not None
        for word in each.name.split(".")
    }
    outside = (
        stored.name.split(".")
        for stored in table.stored
        if stored.first.layer is None and stored.first.float_reason
    )
    roots = (
        next((word for word in words[:-1] if word not in inside and not word.isdigit()), None)
        for words in outside
    )
    # A drafting layer that is stored as one more layer has no word of its own, and SGLang calls it so.
    last = f"{table.layers}.{table.sizes.layers}."
    drafting = [each for each in linears if each.name.startswith(last)]
    drafts = "decoder" not in inside and drafting and not any(each.weight for each in drafting)
    return [root for root in dict.fromkeys([*roots, "decoder" if drafts else None]) if root]
