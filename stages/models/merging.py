"""Merges a LoRA adapter into a store, lazily, so that each tensor is merged as it is read."""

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


def trained_vocabulary(adapter: Adapter, table: Table) -> int:
    """An adapter that added tokens brings an embedding of its own."""
    stored_tensors, saved = (
        _stored_by_key(table),
        {_bare(key): entry for key, entry in adapter.replacements.items()},
    )
    tables = (
        entry
        for key, entry in saved.items()
        if key in stored_tensors and stored_tensors[key].first is table.embedding
    )
    return next((entry.shape[0] for entry in tables), table.sizes.vocab)


def merge_adapter(store: Store, adapter: Adapter) -> None:
    """Only what the adapter names changes, so a head that was tied to a changed embedding is tied no longer."""
    _Merge(store, adapter).run()


def _bare(key: str) -> str:
    """An adapter names modules as the release and the class that it was trained with wrapped them."""
    return re.sub(r"(?<![^.])(transformer|(language_|text_|vision_)?model)\.", "", key)


def _stored_by_key(table: Table) -> dict[str, StoredTensor]:
    """The language model's own come last, so that they hold if a tower has the same bare name."""
    found: dict[str, StoredTensor] = {}
    for stored in sorted(table.stored, key=lambda stored: stored.first.float_reason is None):
        info = stored.first
        other = (
            info.live if info.kind != "expert" else info.weight if stored.experts is None else None
        )
        found |= {_bare(key): stored for key in (stored.tensor, other) if key}
    return found


class _Merge:
    def __init__(self, store: Store, adapter: Adapter) -> None:
        self.store, self.adapter, self.table = store, adapter, model_of(store).table
        self.stored_tensors = _stored_by_key(self.table)

    def run(self) -> None:
        was_tied = is_tied(self.store)
        for key, entry in self.adapter.replacements.items():
            stored = self._stored(key)
            self._check_shape(key, entry.shape, stored.shape)
            tensors = stored.cut(stored.matrices(entry))
            self.store |= {
                name: finite(each, key, self.store[name].dtype) for name, each in tensors.items()
            }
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
                    f"{self.adapter.folder} has no tensor for {missing}, which its config has trained. "
                    "Save the adapter again, with all its shards gathered."
                )

    def _missing(self) -> Iterator[str]:
        """A list of layers is held against the config if the adapter has any of it. It may never have seen a tower."""
        adapter, modules = self.adapter, [*self.adapter.updates, *self.adapter.tokens]
        roots = {
            found[0]
            for key in (*modules, *adapter.replacements)
            if (found := re.match(r".*?\.(?=\d+\.)", key))
        }
        changed = {
            stored.first
            for module in modules
            if (stored := self.stored_tensors.get(_bare(f"{module}.weight")))
        }
        saved = {self._stored(key).first for key in adapter.replacements}
        kinds = (
            "linear",
            "embedding",
            "head",
            *["expert"] * any(info.kind == "expert" for info in changed),
        )
        for key, stored in self.stored_tensors.items():
            info, module = stored.first, key.removesuffix(".weight")
            names = [
                root + module.removeprefix(_bare(root))
                for root in roots
                if key.startswith(_bare(root))
            ]
            names += (
                [info.module]
                if info.module and info.kind in ("embedding", "head") and info.part
                else []
            )
            for name in names if key != module else ():
                is_targeted = info.kind in kinds and adapter.targets(name)
                if (is_targeted and info not in changed) or (
                    adapter.saves(name) and info not in saved
                ):
                    yield name
        for info in (
            info for info in self.table.weights if info.expert == 0 and info.part in ("up", "down")
        ):
            count = sum(
                _bare(module).removesuffix(".base_layer") == _bare(str(info.live))
                for module in modules
            )
            if count < sum(
                self._is_targeted(str(info.live), each) for each in ("gate_up_proj", "down_proj")
            ):
                yield str(info.live)

    def _is_targeted(self, experts: str, parameter: str) -> bool:
        targets = self.adapter.config.get("target_parameters") or []
        return any(
            f".{_bare(experts)}.{parameter}".endswith(f".{_bare(target)}") for target in targets
        )

    def _merge_tokens(self, module: str, ids: list[int], values: Entry, was_tied: bool) -> None:
        """PEFT gives a tied head the same rows, unless it has its own."""
        info = self._stored(f"{module}.weight").first
        self._check_shape(module, values.shape, (len(ids), info.shape[1]))
        self._check_shape(module, (max(info.shape[0], max(ids) + 1), info.shape[1]), info.shape)
        values = finite(values, module, self.store[info.weight].dtype)
        merged = self.store[info.weight].map(
            lambda table, new: table.index_copy(0, torch.tensor(ids), new), values
        )
        is_shared = was_tied and info is self.table.embedding and len(self.adapter.tokens) == 1
        tied = [self.table.head] if is_shared else []
        self.store |= {each.weight: merged for each in (info, *tied) if each}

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
                f"With {self.adapter.folder}, {key} is {list(shape)} where the model needs {list(expected)}. "
                "Name the base that it was trained on in model.path."
            )

    def _merge_module(self, module: str, parts: Mapping[str, Entry]) -> None:
        stored, up, down = self._stored(f"{module}.weight"), parts["B"], parts["A"]
        scale = self.adapter.scale(module, down.shape[0])
        if stored.first.kind == "embedding":
            if "magnitude" in parts:
                raise UserError(
                    f"model.adapter cannot merge DoRA on {module}, an embedding. Merge it with PEFT."
                )
            up, down = down.transpose(), up.transpose()
        self._check_shape(
            module,
            (*up.shape, *down.shape[1:]),
            (*stored.matrix_shape[:1], down.shape[0], *stored.matrix_shape[1:]),
        )
        ups, magnitudes = (
            stored.cut([up]),
            stored.cut([parts["magnitude"]]) if "magnitude" in parts else {},
        )
        for info in stored.weights:
            self._add(info, ups[info.weight], down, scale, magnitudes.get(info.weight))
        if "bias" in parts:
            for name, change in self._stored(f"{module}.bias").cut([parts["bias"]]).items():
                self.store[name] = self.store[name].map(
                    lambda bias, more: (bias + scale * more).to(bias.dtype), change
                )

    def _merge_experts(self, module: str, parts: Mapping[str, Entry]) -> None:
        """PEFT wraps the experts once for each parameter that it adapts. Of two, the inner one is gate and up."""
        name = module.removesuffix(".base_layer")
        infos = [
            info
            for info in self.table.weights
            if info.kind == "expert" and _bare(str(info.live)) == _bare(name)
        ]
        if not infos:
            self._stored(name)
        is_down = module == name and self._is_targeted(name, "down_proj")
        infos = [info for info in infos if (info.part == "down") == is_down]
        count, up, down = len({info.expert for info in infos}), parts["B"], parts["A"]
        groups = [tuple(info for info in infos if info.expert == expert) for expert in range(count)]
        interleaved = any(
            stored.interleaved for stored in self.table.stored if stored.first in groups[0]
        )
        stored, rank = (
            StoredTensor(name, tuple(groups), interleaved=interleaved),
            down.shape[0] // count,
        )
        outputs, inputs = stored.matrix_shape
        self._check_shape(
            module, (*up.shape, *down.shape), (outputs, count * rank, count * rank, inputs)
        )
        version = [
            int(each) for each in str(self.adapter.config.get("peft_version", "0.0")).split(".")[:2]
        ]
        if outputs == inputs and version < [0, 22]:
            raise UserError(
                f"PEFT before 0.22 may have transposed {module}, and a square matrix does not show it. "
                "Merge the adapter with the PEFT that trained it."
            )
        scale = self.adapter.scale(f"{name}.{'down_proj' if is_down else 'gate_up_proj'}", rank)
        ups = stored.cut(
            [
                up.map(lambda value, e=e: value[:, e::count], shape=(outputs, rank))
                for e in range(count)
            ]
        )
        for expert, group in enumerate(groups):
            for info in group:
                self._add(info, ups[info.weight], down.narrow(0, expert * rank, rank), scale)

    def _add(
        self, info: WeightInfo, up: Entry, down: Entry, scale: float, magnitude: Entry | None = None
    ) -> None:
        weight, blocks, first = self.store[info.weight], [], 0
        for block in in_row_blocks(weight) if info.kind in ("embedding", "head") else [weight]:
            others = [each.narrow(0, first, block.shape[0]) for each in (up, magnitude) if each]
            merged = block.map(partial(_merged, scale), down, *others, dtype=torch.float32)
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
    merged = torch.addmm(weight.float(), up, down, alpha=scale)
    return merged if magnitude is None else merged * (magnitude / merged.norm(dim=1))[:, None]
