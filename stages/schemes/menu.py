"""What a budget can choose from in a format, and how a choice is said as ordinary keys of `quant`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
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


@dataclass(frozen=True, eq=False)
class Unit:
    """What gets one encoding."""

    pattern: str  # that names it in a rule
    sets: tuple[FusedSet, ...]
    keeps_blocks: bool = True  # as TargetTensor's

    @staticmethod
    def of(pattern: str, tensors: Sequence[TargetTensor]) -> Unit:
        sets = dict.fromkeys(members for tensor in tensors for members in tensor.groups)
        return Unit(pattern, tuple(sets), all(tensor.keeps_blocks for tensor in tensors))

    @cached_property
    def weights(self) -> list[WeightInfo]:
        return [info for members in self.sets for info in members]

    @cached_property
    def shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(info.shape for info in self.weights)

    @property
    def is_measured(self) -> bool:
        """Or else nothing tells what an error in it costs."""
        first = self.sets[0][0]
        return self.keeps_blocks and (
            first.is_quantized_by_default or first.part in ("embedding", "head")
        )

    def fits(self, encoding: Encoding) -> bool:
        length = encoding.length if isinstance(encoding, BlockType) else encoding.group or 1
        return not any(shape[1] % length for shape in self.shapes)


Choice = Mapping[Unit, Encoding | None]  # None is float


@dataclass(frozen=True)
class Menu:
    plain: Rotating  # the scheme, as it only rounds
    units: Callable[[Store], list[Unit]]
    encodings: Sequence[Encoding]
    bytes_of: Callable[
        [Any, tuple[int, ...], int], int
    ]  # of a weight, given the bytes of one of the model's floats
    keys: Callable[[Choice], dict[str, Any]]
    may_keep_tables_float: bool

    @property
    def scheme(self) -> type[Rotating]:
        return type(self.plain)


def _integer_units(store: Store) -> list[Unit]:
    table = model_of(store).table
    found: dict[str, list[FusedSet]] = defaultdict(list)
    tables = [
        (info,)
        for info in (table.embedding, table.head)
        if info and not (info is table.head and is_tied(store))
    ]
    for members in (*table.fused_sets, *tables):
        first = members[0]
        found[
            f"{first.name.partition('.experts.')[0]}.experts.*"
            if first.kind == "expert"
            else first.fused_name
        ].append(members)
    return [Unit(pattern, tuple(sets)) for pattern, sets in found.items()]


def _integer_bytes(encoding: Encoding, shape: tuple[int, ...], float_bytes: int) -> int:
    (rows, columns), groups, bits = shape, encoding.scale_shape(shape)[1], encoding.grid.bits
    zeros = 0 if encoding.grid.symmetric else 4 * words_for(rows, bits) * groups
    return 4 * rows * words_for(columns, bits) + rows * groups * float_bytes + zeros


def _integer_keys(choice: Choice) -> dict[str, Any]:
    def settings(encoding: Encoding) -> dict[str, Any]:
        return {
            "bits": encoding.grid.bits,
            "group_size": encoding.group or -1,
            "symmetric": encoding.grid.symmetric,
        }

    chosen = {unit: encoding for unit, encoding in choice.items() if encoding}
    usual = Counter(chosen.values()).most_common(1)[0][0]
    tables = {
        unit.weights[0].kind: each.grid.bits
        for unit, each in chosen.items()
        if unit.weights[0].layer is None
    }
    rules = [
        {"match": unit.pattern, **settings(each)} for unit, each in chosen.items() if each != usual
    ]
    ends = {"head": "head" in tables, "embedding": tables.get("embedding")}
    return {**settings(usual), **ends, "rules": rules}


# Each option is measured on every layer, so zero points are offered only where they are usual.
_GRIDS = [*(Grid("int", bits) for bits in range(2, 9)), Grid("int", 4, symmetric=False)]
INTEGERS = Menu(
    Gptq(effort="round"),
    _integer_units,
    [Encoding(grid, (1, group)) for grid, group in product(_GRIDS, (0, 128, 64, 32))],
    _integer_bytes,
    _integer_keys,
    may_keep_tables_float=True,
)
