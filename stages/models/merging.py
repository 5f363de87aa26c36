"""Merges a LoRA adapter into a store, lazily, so that each tensor is merged as it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from pipeline.entry import Entry, concat
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.table import Place, Row, Table
from stages.sources.adapter import Adapter
from stages.sources.weights import finite, in_row_blocks


def trained_vocabulary(adapter: Adapter, table: Table) -> int:
    """An adapter that added tokens brings an embedding of its own."""
    places = _places_by_key(table)
    tables = (
        entry for key, entry in adapter.replacements.items() if key in places and places[key].first is table.embedding
    )
    return next((entry.shape[0] for entry in tables), table.sizes.vocab)


def merge_adapter(store: Store, adapter: Adapter) -> None:
    """Only what the adapter names changes, so a head that was tied to a changed embedding is tied no longer."""
    _Merge(store, adapter).run()


def _places_by_key(table: Table) -> dict[str, Place]:
    """An adapter names the modules that it was trained on, as that release and class of transformers did."""
    found: dict[str, Place] = {}
    for place in table.places:
        row = place.first
        keys = [place.tensor, *([row.live] if row.live and row.kind != "expert" else [])]
        if place.experts is None and row.kind == "expert":
            keys.append(row.weight)
        if row.layer is not None:  # as the language model of a vision-language model has it when it is loaded alone
            keys += [key.replace(table.layers, "model.layers", 1) for key in keys]
        found |= dict.fromkeys(keys, place)
    return found


class _Merge:
    def __init__(self, store: Store, adapter: Adapter) -> None:
        self.store, self.adapter, self.table = store, adapter, model_of(store).table
        self.places = _places_by_key(self.table)

    def run(self) -> None:
        for key, entry in self.adapter.replacements.items():
            place = self._place(key)
            self._check_shape(key, entry.shape, place.shape)
            tensors = place.cut(place.matrices(entry))
            self.store |= {name: finite(each, key, self.store[name].dtype) for name, each in tensors.items()}
        for row in self.table.rows:
            self._check_shape(row.weight, self.store[row.weight].shape, row.shape)
        for module, parts in self.adapter.updates.items():
            if module.removesuffix(".base_layer").endswith(".experts"):
                self._merge_experts(module, parts)
            else:
                self._merge_module(module, parts)

    def _place(self, key: str) -> Place:
        if key not in self.places:
            raise UserError(
                f"{self.adapter.folder} changes {key}, which the model does not have. "
                "Name the base that it was trained on in model.path."
            )
        return self.places[key]

    def _check_shape(self, key: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(shape) != tuple(expected):
            raise UserError(
                f"With {self.adapter.folder}, {key} is {list(shape)} where the model needs {list(expected)}. "
                "Name the base that it was trained on in model.path."
            )

    def _merge_module(self, module: str, parts: Mapping[str, Entry]) -> None:
        place, up, down = self._place(f"{module}.weight"), parts["B"], parts["A"]
        scale = self.adapter.scale(module, down.shape[0])
        if place.first.kind == "embedding":
            if "magnitude" in parts:
                raise UserError(f"model.adapter cannot merge DoRA on {module}, an embedding. Merge it with PEFT.")
            up, down = down.transpose(), up.transpose()
        self._check_shape(
            module, (*up.shape, *down.shape[1:]), (*place.matrix_shape[:1], down.shape[0], *place.matrix_shape[1:])
        )
        ups, magnitudes = place.cut([up]), place.cut([parts["magnitude"]]) if "magnitude" in parts else {}
        for row in place.rows:
            self._add(row, ups[row.weight], down, scale, magnitudes.get(row.weight))
        if "bias" in parts:
            for name, change in self._place(f"{module}.bias").cut([parts["bias"]]).items():
                self.store[name] = self.store[name].map(lambda bias, more: (bias + scale * more).to(bias.dtype), change)

    def _merge_experts(self, module: str, parts: Mapping[str, Entry]) -> None:
        """PEFT wraps the experts once for each parameter that it adapts. Of two, the inner one is gate and up."""
        name = module.removesuffix(".base_layer")
        rows = [row for row in self.table.rows if row.kind == "expert" and row.live == name]
        if not rows:
            self._place(name)
        targets = self.adapter.config.get("target_parameters") or []
        is_down = module == name and any(f".{name}.down_proj".endswith(f".{target}") for target in targets)
        rows = [row for row in rows if (row.part == "down") == is_down]
        count, up, down = len({row.expert for row in rows}), parts["B"], parts["A"]
        groups = [tuple(row for row in rows if row.expert == expert) for expert in range(count)]
        interleaved = any(place.interleaved for place in self.table.places if place.first in groups[0])
        place, rank = Place(name, tuple(groups), interleaved=interleaved), down.shape[0] // count
        outputs, inputs = place.matrix_shape
        self._check_shape(module, (*up.shape, *down.shape), (outputs, count * rank, count * rank, inputs))
        version = [int(each) for each in str(self.adapter.config.get("peft_version", "0.0")).split(".")[:2]]
        if outputs == inputs and version < [0, 22]:
            raise UserError(
                f"PEFT before 0.22 may have transposed {module}, and a square matrix does not show it. "
                "Merge the adapter with the PEFT that trained it."
            )
        scale = self.adapter.scale(f"{name}.{'down_proj' if is_down else 'gate_up_proj'}", rank)
        ups = place.cut([up.map(lambda value, e=e: value[:, e::count], shape=(outputs, rank)) for e in range(count)])
        for expert, group in enumerate(groups):
            for row in group:
                self._add(row, ups[row.weight], down.narrow(0, expert * rank, rank), scale)

    def _add(self, row: Row, up: Entry, down: Entry, scale: float, magnitude: Entry | None = None) -> None:
        weight, blocks, first = self.store[row.weight], [], 0
        for block in in_row_blocks(weight) if row.kind in ("embedding", "head") else [weight]:
            others = [each.narrow(0, first, block.shape[0]) for each in (up, magnitude) if each]
            merged = block.map(partial(_merged, scale), down, *others, dtype=torch.float32)
            blocks.append(finite(merged, f"{row.weight} with the adapter", weight.dtype))
            first += block.shape[0]
        self.store[row.weight] = concat(blocks)


def _merged(
    scale: float, weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor, magnitude: torch.Tensor | None = None
) -> torch.Tensor:
    merged = torch.addmm(weight.float(), up, down, alpha=scale)
    return merged if magnitude is None else merged * (magnitude / merged.norm(dim=1))[:, None]
