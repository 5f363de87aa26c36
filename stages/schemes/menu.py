"""What a budget can choose from in a format, and how a choice is said as keys of `quant`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import Any

from pipeline.store import Store
from stages.models.model import is_tied, model_of
from stages.models.table import FusedSet, WeightInfo
from stages.numerics.block_types import BlockType
from stages.numerics.grids import Encoding, Grid
from stages.numerics.packing import words_for
from stages.schemes.integers import Gptq
from stages.schemes.scheme import Rotating
from stages.targets.layout import TargetTensor

_WORD_BYTES = 4  # integers are packed into int32


@dataclass(frozen=True, eq=False)
class Unit:
    """The weights that a budget gives one encoding together."""

    pattern: str  # the glob that names it in a rule
    sets: tuple[FusedSet, ...]
    keeps_blocks: bool = True  # false if it can be quantized only after the format rearranges it

    @staticmethod
    def of(pattern: str, tensors: Sequence[TargetTensor]) -> Unit:
        """The unit of the weights that these tensors of a target are made from."""
        sets = dict.fromkeys(chain.from_iterable(tensor.groups for tensor in tensors))
        keeps_blocks = all(tensor.keeps_blocks for tensor in tensors)
        return Unit(pattern, tuple(sets), keeps_blocks)

    @cached_property
    def weights(self) -> list[WeightInfo]:
        return list(chain.from_iterable(self.sets))

    @cached_property
    def shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(info.shape for info in self.weights)

    @property
    def is_measured(self) -> bool:
        """Whether the sensitivity pass can tell what an error in it costs."""
        if not self.keeps_blocks:
            return False
        first = self.sets[0][0]
        return first.is_quantized_by_default or first.part in ("embedding", "head")

    def fits(self, encoding: Encoding) -> bool:
        """Whether its rows are made of whole blocks or groups of the encoding."""
        length = encoding.length if isinstance(encoding, BlockType) else (encoding.group or 1)
        return all(shape[1] % length == 0 for shape in self.shapes)


Choice = Mapping[Unit, Encoding | None]  # None is float


@dataclass(frozen=True)
class Menu:
    """What a budget can choose from in one format."""

    plain: Rotating  # the format's scheme at effort=round, with which a search plans its trials
    units: Callable[[Store], list[Unit]]
    encodings: Sequence[Encoding]
    # The bytes of a weight, from its encoding, its shape and the bytes of a float of the model.
    bytes_of: Callable[[Any, tuple[int, ...], int], int]
    keys: Callable[[Choice], dict[str, Any]]  # says a choice as keys of `quant`
    # Whether the embedding and the head may stay float. It is true only of `INTEGERS`, and a search
    # also takes it to mean that the format's engines load only some of the encodings.
    may_keep_tables_float: bool

    @property
    def scheme(self) -> type[Rotating]:
        return type(self.plain)


def _integer_units(store: Store) -> list[Unit]:
    """A unit for each fused set and table, but only one for all the experts of a layer."""
    table = model_of(store).table
    sets = list(table.fused_sets)
    if table.embedding:
        sets.append((table.embedding,))
    if table.head and not is_tied(store):
        sets.append((table.head,))

    by_pattern: dict[str, list[FusedSet]] = defaultdict(list)
    for members in sets:
        first = members[0]
        if first.kind == "expert":
            block_name = first.name.partition(".experts.")[0]
            by_pattern[f"{block_name}.experts.*"].append(members)
        else:
            by_pattern[first.fused_name].append(members)
    return [Unit(pattern, tuple(unit_sets)) for pattern, unit_sets in by_pattern.items()]


def _integer_bytes(encoding: Encoding, shape: tuple[int, ...], float_bytes: int) -> int:
    """The bytes of a weight's packed codes, its scales and its packed zero points."""
    rows, columns = shape
    groups = encoding.scale_shape(shape)[1]
    bits = encoding.grid.bits
    codes = _WORD_BYTES * rows * words_for(columns, bits)
    scales = rows * groups * float_bytes
    zeros = 0 if encoding.grid.symmetric else _WORD_BYTES * words_for(rows, bits) * groups
    return codes + scales + zeros


def _integer_keys(choice: Choice) -> dict[str, Any]:
    """A choice as keys of `Gptq`: the commonest encoding, and a rule for each unit with another."""

    def settings(encoding: Encoding) -> dict[str, Any]:
        return {
            "bits": encoding.grid.bits,
            "group_size": encoding.group or -1,
            "symmetric": encoding.grid.symmetric,
        }

    chosen = {unit: encoding for unit, encoding in choice.items() if encoding}
    usual = Counter(chosen.values()).most_common(1)[0][0]
    table_bits: dict[str, int] = {}  # for "head" and "embedding", if they are quantized
    rules = []
    for unit, encoding in chosen.items():
        first = unit.weights[0]
        if first.layer is None:
            table_bits[first.kind] = encoding.grid.bits
        if encoding != usual:
            rules.append({"match": unit.pattern, **settings(encoding)})
    return {
        **settings(usual),
        "head": "head" in table_bits,
        "embedding": table_bits.get("embedding"),
        "rules": rules,
    }


# Each option is measured on every layer, so zero points are offered only where they are usual.
_GRIDS = [*(Grid("int", bits) for bits in range(2, 9)), Grid("int", 4, symmetric=False)]
_GROUPS = (0, 128, 64, 32)  # 0 is a scale for each channel
INTEGERS = Menu(
    plain=Gptq(effort="round"),
    units=_integer_units,
    encodings=[Encoding(grid, (1, group)) for grid, group in product(_GRIDS, _GROUPS)],
    bytes_of=_integer_bytes,
    keys=_integer_keys,
    may_keep_tables_float=True,
)
