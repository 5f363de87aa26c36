"""Merges a LoRA adapter into a store, lazily, so that each tensor is merged as it is read.

A weight becomes `W + scale * B @ A`, where `Adapter.scale` is alpha over the rank, or over its root
for rsLoRA. The code calls B `up` and A `down`, which are not the MLP's projections of those names.
An adapter may also bring tensors that were trained whole (`replacements`), and single rows of the
embedding (`tokens`). Names are compared as *bare* keys: see `_bare`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, reading
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.model import is_tied, model_of
from stages.models.table import StoredTensor, Table, WeightInfo
from stages.sources.adapter import CONFIG, Adapter
from stages.sources.weights import finite, in_row_blocks

_LAYER_LIST = re.compile(r".*?\.(?=\d+\.)")  # a key up to its layer's number


def trained_vocabulary(adapter: Adapter, table: Table) -> int:
    """The size of the vocabulary that the adapter was trained with.

    An adapter that added tokens brings an embedding of its own.
    """
    stored_tensors = _stored_by_key(table)
    replacements = {_bare(key): entry for key, entry in adapter.replacements.items()}
    for key, entry in replacements.items():
        if key in stored_tensors and stored_tensors[key].first is table.embedding:
            return entry.shape[0]
    return table.sizes.vocab


def merge_adapter(store: Store, adapter: Adapter) -> None:
    """Replaces the store's entries with merged ones.

    Only what the adapter names changes, so a head that was tied to a changed embedding is tied no
    longer.
    """
    _Merge(store, adapter).run()


def _bare(key: str) -> str:
    """Strips from a key the names of wrappers, such as `model.` and `transformer.`.

    An adapter names modules as the release and the class that it was trained with wrapped them.
    """
    return re.sub(r"(?<![^.])(transformer|(language_|text_|vision_)?model)\.", "", key)


def _stored_by_key(table: Table) -> dict[str, StoredTensor]:
    """The stored tensors, by each bare key that an adapter may call them.

    Where a tower's tensor has the same bare key as the language model's, the latter wins: a tower's
    matrices have a `float_reason`, so they are sorted first and then overwritten.
    """
    by_key = {}
    for stored in sorted(table.stored, key=lambda stored: stored.first.float_reason is None):
        info = stored.first
        keys: list[str | None] = [stored.tensor]
        if info.kind != "expert":
            keys.append(info.live)
        elif stored.experts is None:
            keys.append(info.weight)
        for key in keys:
            if key:
                by_key[_bare(key)] = stored
    return by_key


class _Merge:
    """The merging of one adapter into one store."""

    def __init__(self, store: Store, adapter: Adapter) -> None:
        self.store = store
        self.adapter = adapter
        self.table = model_of(store).table
        self.stored_tensors = _stored_by_key(self.table)

    def run(self) -> None:
        was_tied = is_tied(self.store)
        for key, entry in self.adapter.replacements.items():
            self._replace(key, entry)
        for info in self.table.weights:
            self._check_shape(info.weight, self.store[info.weight].shape, info.shape)
        for module, (ids, values) in self.adapter.tokens.items():
            self._merge_tokens(module, ids, values, was_tied)
        for module, parts in self.adapter.updates.items():
            if module.removesuffix(".base_layer").endswith(".experts"):
                self._merge_experts(module, parts)
            else:
                self._merge_module(module, parts)
        with reading(self.adapter.folder / CONFIG, "Restore the adapter's own file."):
            if missing := next(self._missing(), None):
                raise UserError(
                    f"{self.adapter.folder} has no tensor for {missing}, which its config has "
                    "trained. Save the adapter again, with all its shards gathered."
                )

    def _replace(self, key: str, entry: Entry) -> None:
        """Takes a tensor that the adapter has saved whole in place of the model's."""
        stored = self._stored(key)
        self._check_shape(key, entry.shape, stored.shape)
        weights = stored.cut(stored.matrices(entry))
        self.store |= {
            name: finite(weight, key, self.store[name].dtype) for name, weight in weights.items()
        }

    def _missing(self) -> Iterator[str]:
        """Yields the modules that the adapter's config has trained, and that its files lack."""
        modules = [*self.adapter.updates, *self.adapter.tokens]
        yield from self._missing_modules(modules)
        yield from self._missing_experts(modules)

    def _missing_modules(self, modules: Sequence[str]) -> Iterator[str]:
        """Yields what is missing beside `modules`, those that the adapter has changes for."""
        layer_lists = self._layer_lists([*modules, *self.adapter.replacements])
        changed = set()
        for module in modules:
            if stored := self.stored_tensors.get(_bare(f"{module}.weight")):
                changed.add(stored.first)
        saved = {self._stored(key).first for key in self.adapter.replacements}
        kinds = ["linear", "embedding", "head"]
        if any(info.kind == "expert" for info in changed):
            kinds.append("expert")
        for key, stored in self.stored_tensors.items():
            if not key.endswith(".weight"):
                continue
            info = stored.first
            for name in self._names_in_adapter(key, info, layer_lists):
                is_targeted = info.kind in kinds and self.adapter.targets(name)
                lacks_update = is_targeted and info not in changed
                if lacks_update or (self.adapter.saves(name) and info not in saved):
                    yield name

    @staticmethod
    def _layer_lists(keys: Sequence[str]) -> set[str]:
        """The lists of layers of which the adapter has anything.

        Only those are held against its config, as it may never have seen a tower.
        """
        layer_lists = set()
        for key in keys:
            if match := _LAYER_LIST.match(key):
                layer_lists.add(match[0])
        return layer_lists

    @staticmethod
    def _names_in_adapter(key: str, info: WeightInfo, layer_lists: set[str]) -> list[str]:
        """The names that the adapter's config may have for the module of the weight `key`."""
        module = key.removesuffix(".weight")
        names = []
        for layer_list in layer_lists:
            if key.startswith(_bare(layer_list)):
                names.append(layer_list + module.removeprefix(_bare(layer_list)))
        if info.module and info.kind in ("embedding", "head") and info.part:
            names.append(info.module)
        return names

    def _missing_experts(self, modules: Sequence[str]) -> Iterator[str]:
        """Yields the experts' modules that have fewer updates than targeted parameters."""
        adapted = [_bare(module).removesuffix(".base_layer") for module in modules]
        for info in self.table.weights:
            if info.expert != 0 or info.part not in ("up", "down"):
                continue
            experts = str(info.live)
            targeted = sum(
                self._is_targeted(experts, name) for name in ("gate_up_proj", "down_proj")
            )
            if adapted.count(_bare(experts)) < targeted:
                yield experts

    def _is_targeted(self, experts: str, parameter: str) -> bool:
        """Whether the adapter's config targets that parameter of a module of experts."""
        targets = self.adapter.config.get("target_parameters") or []
        path = f".{_bare(experts)}.{parameter}"
        return any(path.endswith(f".{_bare(target)}") for target in targets)

    def _merge_tokens(self, module: str, ids: list[int], values: Entry, was_tied: bool) -> None:
        """Replaces the rows of trained tokens.

        PEFT gives a tied head the same rows, unless it has its own.
        """
        info = self._stored(f"{module}.weight").first
        width = info.shape[1]
        self._check_shape(module, values.shape, (len(ids), width))
        # This check fails if a trained id lies past the last row.
        rows_needed = max(info.shape[0], max(ids) + 1)
        self._check_shape(module, (rows_needed, width), info.shape)
        weight = self.store[info.weight]
        values = finite(values, module, weight.dtype)
        merged = weight.map(lambda table, new: table.index_copy(0, torch.tensor(ids), new), values)
        self.store[info.weight] = merged
        is_shared = was_tied and info is self.table.embedding and len(self.adapter.tokens) == 1
        if is_shared and self.table.head:
            self.store[self.table.head.weight] = merged

    def _stored(self, key: str) -> StoredTensor:
        if _bare(key) not in self.stored_tensors:
            raise UserError(
                f"{self.adapter.folder} changes {key}, which the model does not have. "
                "Name the base that it was trained on in model.path."
            )
        return self.stored_tensors[_bare(key)]

    def _check_shape(self, key: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(shape) != tuple(expected):
            raise UserError(
                f"With {self.adapter.folder}, {key} is {list(shape)} where the model needs "
                f"{list(expected)}. Name the base that it was trained on in model.path."
            )

    def _merge_module(self, module: str, parts: Mapping[str, Entry]) -> None:
        """Merges one module's update: the matrices A and B, and any DoRA magnitude and bias."""
        stored = self._stored(f"{module}.weight")
        up = parts["B"]  # [outputs, rank]
        down = parts["A"]  # [rank, inputs]
        scale = self.adapter.scale(module, down.shape[0])
        # For an embedding, PEFT's A is [rank, vocab] and its B is [hidden, rank].
        if stored.first.kind == "embedding":
            if "magnitude" in parts:
                raise UserError(
                    f"model.adapter cannot merge DoRA on {module}, an embedding. "
                    "Merge it with PEFT."
                )
            up = parts["A"].transpose()
            down = parts["B"].transpose()
        rank = down.shape[0]
        # One check covers both factors: [outputs, rank, inputs].
        expected = (*stored.matrix_shape[:1], rank, *stored.matrix_shape[1:])
        self._check_shape(module, (*up.shape, *down.shape[1:]), expected)
        ups = stored.cut([up])
        magnitudes = {}
        if "magnitude" in parts:
            magnitudes = stored.cut([parts["magnitude"]])
        for info in stored.weights:
            self._add(info, ups[info.weight], down, scale, magnitudes.get(info.weight))
        if "bias" in parts:
            changes = self._stored(f"{module}.bias").cut([parts["bias"]])
            for name, change in changes.items():
                self.store[name] = self.store[name].map(
                    lambda bias, more: (bias + scale * more).to(bias.dtype), change
                )

    def _merge_experts(self, module: str, parts: Mapping[str, Entry]) -> None:
        """Merges the update of one parameter of stacked experts.

        PEFT wraps the experts' module once for each parameter that it adapts, and its keys do not
        name the parameter. With two, the inner wrapper, whose name ends in `.base_layer`, has
        gate_up_proj, and the outer one down_proj. With one, the config's `target_parameters` tell.
        """
        name = module.removesuffix(".base_layer")
        weights = self._expert_weights(name)
        is_down = module == name and self._is_targeted(name, "down_proj")
        weights = [info for info in weights if (info.part == "down") == is_down]
        up = parts["B"]  # [outputs, rank * experts], in which the experts' columns alternate
        down = parts["A"]  # [experts * rank, inputs]
        stacked = self._stacked(name, weights)
        count = len(stacked.groups)
        rank = down.shape[0] // count
        outputs, inputs = stacked.matrix_shape
        expected = (outputs, count * rank, count * rank, inputs)
        self._check_shape(module, (*up.shape, *down.shape), expected)
        version = self._peft_version()
        if outputs == inputs and version < [0, 22]:
            raise UserError(
                f"PEFT before 0.22 may have transposed {module}, and a square matrix does not show "
                "it. Merge the adapter with the PEFT that trained it."
            )
        parameter = "down_proj" if is_down else "gate_up_proj"
        scale = self.adapter.scale(f"{name}.{parameter}", rank)

        def up_of(expert: int) -> Entry:
            return up.map(lambda value: value[:, expert::count], shape=(outputs, rank))

        ups = stacked.cut([up_of(expert) for expert in range(count)])
        for expert, group in enumerate(stacked.groups):
            for info in group:
                self._add(info, ups[info.weight], down.narrow(0, expert * rank, rank), scale)

    def _expert_weights(self, module: str) -> list[WeightInfo]:
        """The weights of all the experts in that module."""
        weights = []
        for info in self.table.weights:
            if info.kind == "expert" and _bare(str(info.live)) == _bare(module):
                weights.append(info)
        if not weights:
            self._stored(module)  # raises, as the model has no such module
        return weights

    def _stacked(self, name: str, weights: Sequence[WeightInfo]) -> StoredTensor:
        """Describes experts' weights as the one parameter that PEFT has adapted."""
        count = len({info.expert for info in weights})
        groups = []
        for expert in range(count):
            groups.append(tuple(info for info in weights if info.expert == expert))
        of_first_expert = [stored for stored in self.table.stored if stored.first in groups[0]]
        interleaved = any(stored.interleaved for stored in of_first_expert)
        return StoredTensor(name, tuple(groups), interleaved=interleaved)

    def _peft_version(self) -> list[int]:
        """The major and minor version of the PEFT that saved the adapter."""
        version = str(self.adapter.config.get("peft_version", "0.0"))
        return [int(number) for number in version.split(".")[:2]]

    def _add(
        self, info: WeightInfo, up: Entry, down: Entry, scale: float, magnitude: Entry | None = None
    ) -> None:
        """Adds `scale * up @ down` to a weight. The large tables are merged in blocks of rows."""
        weight = self.store[info.weight]
        is_large = info.kind in ("embedding", "head")
        float_blocks = in_row_blocks(weight) if is_large else [weight]
        blocks = []
        first = 0
        for block in float_blocks:
            by_row = [up.narrow(0, first, block.shape[0])]
            if magnitude:
                by_row.append(magnitude.narrow(0, first, block.shape[0]))
            merged = block.map(partial(_merged, scale), down, *by_row, dtype=torch.float32)
            blocks.append(finite(merged, f"{info.weight} with the adapter", weight.dtype))
            first += block.shape[0]
        self.store[info.weight] = concat(blocks)


def _merged(
    scale: float,
    weight: torch.Tensor,
    down: torch.Tensor,
    up: torch.Tensor,
    magnitude: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weight with LoRA's update. DoRA also gives each row its `magnitude` as its norm."""
    merged = torch.addmm(weight.float(), up, down, alpha=scale)
    if magnitude is None:
        return merged
    return merged * (magnitude / merged.norm(dim=1))[:, None]
