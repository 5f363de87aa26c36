"""Runs the model in a store one layer at a time. Statistics, the solver, evaluation and verify all go through here."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from pipeline.entry import Entry
from pipeline.errors import UserError, reading
from pipeline.pull import finish_work, pull
from pipeline.store import Store
from stages.models.layer import ATTENTION, Layer, Reached, StandIn, fill
from stages.models.model import whole_model_of
from stages.models.spec import EMBEDDING, HEAD, NORM, POSITIONS, Module, kv_scale
from stages.models.stream import Room, Stream
from stages.numerics.quantized import Quantized
from stages.numerics.served import Linear, on_grid


class Runner:
    def __init__(self, store: Store, room: Room, dtype: torch.dtype = torch.float32) -> None:
        self.store, self.room, self.dtype, self.model = store, room, dtype, whole_model_of(store)
        finish_work(list(store.values()))
        config, architecture = self.model.live_config(), self.model.architecture
        with (
            reading(f"the config in {self.model.folder}", "transformers cannot build that model."),
            torch.device("meta"),
        ):
            self._whole = AutoModelForCausalLM.from_config(
                config,
                attn_implementation=ATTENTION,
                dtype=torch.float32,
                trust_remote_code=self.model.trust_remote_code,
            ).eval()
        self._names = {p.modules[0]: p.stored.live or p.name for p in architecture.places_of(self.model.spec, None)}
        for name, module in list(self._whole.named_modules()):
            if hasattr(module, "inv_freq"):  # in no checkpoint, and empty on the meta device
                self._whole.set_submodule(name, type(module)(config).to(room.device))
        # The model's own forward pass, with recorders for layers, tells what each layer must be called with.
        layers = self._whole.get_submodule(architecture.layers)
        self._empty = list(layers)
        for index in range(len(layers)):
            layers[index] = StandIn(partial(self._record, index))
        self._arguments: dict[tuple[int, ...], tuple[tuple[Any, ...], dict[str, Any]]] = {}

    def embed(self, batches: Mapping[int, torch.Tensor]) -> Stream:
        """The first layer's input for token ids [samples, length]."""
        stream = Stream(self.room)
        if not batches:
            return stream
        used = torch.cat([ids.flatten() for ids in batches.values()]).unique()
        table = self._whole.get_submodule(self._names[EMBEDDING])
        fill(table, {"weight": _rows(self.store[EMBEDDING.weight], used).to(self.room.device)})
        table.padding_idx = self._whole.config.pad_token_id = None  # the rows have new numbers
        if POSITIONS in self._names:
            fill(self._whole.get_submodule(self._names[POSITIONS]), self.read([POSITIONS])[POSITIONS].parts)
        for number, ids in batches.items():
            try:
                self._whole(input_ids=torch.searchsorted(used, ids).to(self.room.device), use_cache=False)
            except Reached as reached:
                stream[number] = reached.args[0]
        table.weight = None
        return stream

    def layers(self) -> Iterator[Layer]:
        """Each is closed when the next is asked for. For a GPU, the next one is read meanwhile."""
        spec, ahead = self.model.spec, self.room.device.type == "cuda"
        with ThreadPoolExecutor(1) as reader:
            coming = None
            for index in range(spec.layers):
                layer = self.layer(index, coming.result() if coming else self.read(list(spec.modules_of(index))))
                more = ahead and index + 1 < spec.layers
                coming = reader.submit(self.read, list(spec.modules_of(index + 1))) if more else None
                yield layer
                layer.close()

    def layer(self, index: int, weights: Mapping[Module, Linear]) -> Layer:
        def arguments(hidden: torch.Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
            return self._arguments[index, *hidden.shape[:2]]

        layer = Layer(self.model, index, self._empty[index], weights, arguments, self.dtype)
        for role in "kv" if "kv" in self.store.facts else "":
            scale = self.store[kv_scale(index, role)].read().to(self.room.device)
            layer.cache[role] = partial(on_grid, grid=self.store.facts["kv"], scale=scale[:, None, None])
        return layer

    def final_norm(self) -> torch.nn.Module:
        norm: torch.nn.Module = copy.deepcopy(self._whole.get_submodule(self._names[NORM]))
        fill(norm, self.read([NORM])[NORM].parts)
        return norm

    def head(self) -> Linear:
        return self.read([HEAD])[HEAD]

    def read(self, modules: Sequence[Module]) -> dict[Module, Linear]:
        wanted, encodings = {}, {}
        for module in modules:
            weight = self.store[module.weight]
            parts = weight.parts if isinstance(weight, Quantized) else {"weight": weight}
            wanted[module] = parts | ({"bias": self.store[module.bias]} if module.bias in self.store else {})
            encodings[module] = weight.encoding if isinstance(weight, Quantized) else None
        values = pull([entry for parts in wanted.values() for entry in parts.values()])
        return {
            module: Linear({name: next(values).to(self.room.device) for name in parts}, encodings[module])
            for module, parts in wanted.items()
        }

    def _record(self, index: int, hidden: torch.Tensor, *positional: Any, **named: Any) -> torch.Tensor:
        self._arguments[index, *hidden.shape[:2]] = positional, named  # no batch is padded, so its shape decides
        if index + 1 == len(self._empty):
            raise Reached(hidden)
        return hidden


def checked(hidden: torch.Tensor, layer: int) -> float:
    """The largest magnitude in a layer's output."""
    peak = torch.stack(torch.aminmax(hidden)).abs().max()
    if not peak.isfinite():
        raise UserError(f"The activations of layer {layer} hold NaN or infinity. Check its weights and config.json.")
    return float(peak)


def _rows(table: Entry, wanted: torch.Tensor) -> torch.Tensor:
    """Sorted rows of a table, read a block at a time."""
    found, step = [], max(1, (1 << 23) // table.shape[1])
    for first in range(0, table.shape[0], step):
        mine = wanted[(wanted >= first) & (wanted < first + step)] - first
        if len(mine):
            found.append(table.narrow(0, first, min(step, table.shape[0] - first)).read()[mine])
    return torch.cat(found)
