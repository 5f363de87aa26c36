"""Runs the model in a store one layer at a time. Statistics, the solver, evaluation and verify all go through here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import torch

from pipeline.entry import Entry, concat
from pipeline.errors import UserError, cause, is_out_of_memory
from pipeline.pull import finish_work, pull
from pipeline.store import Store
from stages.models.anatomy import is_transposed_linear
from stages.models.kv_scales import KV, kv_scale
from stages.models.live import quietly
from stages.models.model import whole_model_of
from stages.models.table import WeightInfo
from stages.numerics.quantized import Quantized
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.layer import Layer, LayerWeights
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.lazy_weight import FastLinears, LazyWeight, rows_of
from stages.runtime.linear import ReferenceLinear, on_grid
from stages.runtime.modules import first_of, set_tensor
from stages.runtime.outer_model import OuterModel
from stages.runtime.seen import Seen
from stages.runtime.self_check import check_layer

PROBE_SHAPE = (2, 12)  # samples and tokens of the batch that shows how a layer is built


class CannotRun(UserError):
    """The model cannot be run a layer at a time."""


class Runner:
    def __init__(
        self, store: Store, budget: MemoryBudget, dtype: torch.dtype = torch.float32
    ) -> None:
        """Products run in `dtype`."""
        self.store, self.budget, self.dtype, self.model = (
            store,
            budget,
            dtype,
            whole_model_of(store),
        )
        self._table = self.model.table
        self._checked: set[object] = set()
        finish_work(list(store.values()))
        self._keys = self._entries_by_key()
        self._whole = self.model.empty()
        self._empty = list(self._whole.get_submodule(self._table.layers))
        samples, length = PROBE_SHAPE
        ids = (
            torch.randperm(samples * length, generator=torch.Generator().manual_seed(0)).view(
                samples, -1
            )
            + 3
        )
        ids = ids[:, : self.model.positions] % self.model.vocab
        with self.trying():
            self._fill_outside()
            self._outer = OuterModel(self._whole, self._table.layers, budget.device, ids)
            # A short batch that goes through each layer before the real ones do.
            self.probe = self._outer.start(
                {0: ids}, MemoryBudget(float("inf"), None, budget.device)
            )

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Whatever the model's own code raises here says that it does not fit the way in which we run it."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError | OSError) or is_out_of_memory(error):
                raise
            if isinstance(error, NotImplementedError | TypeError) and "MPS" in str(error):
                raise UserError(
                    f"This model needs what a Mac's GPU lacks: {cause(error)}. Use device=cpu."
                ) from error
            raise CannotRun(
                f"quantkiln cannot run this {self.model.model_type} a layer at a time: {cause(error)}. That is our "
                "limit. What needs no data takes the model: recipe=fp8, or recipe=gptq quant.effort=round."
            ) from error

    def embed(
        self,
        batches: Mapping[int, torch.Tensor],
        seen: Mapping[int, Callable[[], Seen]] | None = None,
    ) -> LayerInputs:
        """The first layer's inputs for token ids [samples, length]. `seen` is for the batches with pictures."""
        with self.trying():
            return self._outer.start(batches, self.budget, seen)

    def look_at(self, inputs: Mapping[str, torch.Tensor]) -> Seen:
        """Runs the vision tower on one sample, which is given as the model's inputs."""
        with self.trying(), FastLinears():
            return Seen.of(inputs, self._outer.tower_output(inputs))

    def show_attention(self, layer: Layer) -> None:
        """Lets a watcher of the layer see q, k and v."""
        if layer.is_tapped or layer.index not in self._table.attention:
            return
        with self.trying():
            before = first_of(layer.run(self.probe, 0))
            layer.tap(self._table.attention[layer.index].live, {})
            if not torch.allclose(
                first_of(layer.run(self.probe, 0)), before, 1e-3, 1e-3, equal_nan=True
            ):
                raise ValueError(
                    f"layer {layer.index} computes something else while its attention is watched"
                )

    def layers(self) -> Iterator[Layer]:
        """Each is closed when the next is asked for. For a GPU, the next one is read into RAM meanwhile."""
        count, ahead = self._table.sizes.layers, self.budget.device.type == "cuda"
        with ThreadPoolExecutor(1) as reader:
            coming = None
            for index in range(count):
                weights = coming.result() if coming else self._read(index)
                layer = self._checked_layer(index, weights.to(self.budget.device))
                del weights
                coming = (
                    reader.submit(self._read, index + 1) if ahead and index + 1 < count else None
                )
                with self.trying():
                    probed = layer.run(self.probe, 0)
                yield layer
                self.probe.advance(index, 0, probed)
                layer.close()

    def layer(self, index: int) -> Layer:
        """Again, out of turn. The caller closes it."""
        return self._layer(index, self._read(index).to(self.budget.device), self.dtype)

    def twin(self, layer: Layer) -> Layer:
        """The same layer again, whose weights can be changed apart."""
        return self._layer(layer.index, LayerWeights(layer.weights, layer.others), self.dtype)

    def head_inputs(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        with self.trying():
            return self._outer.head_inputs(inputs, number)

    def logits(
        self, head_inputs: torch.Tensor, watch: Callable[[torch.Tensor], object] = id
    ) -> torch.Tensor:
        with self.trying():
            return self._outer.logits(head_inputs, watch)

    def embedding_multiplier(self) -> float:
        """The factor between the embedding's rows and the first hidden states."""
        ids = self.probe.ids[0]
        infos = rows_of(self.store[self._table.embedding.weight], torch.arange(int(ids.max()) + 1))[
            ids
        ].float()
        hidden = self.embed({0: ids}).hidden[0].cpu()
        return (
            float((hidden * infos).sum() / infos.square().sum().clamp(min=1e-30))
            if hidden.shape == infos.shape
            else 1
        )

    def _linears(self, infos: list[WeightInfo]) -> dict[WeightInfo, ReferenceLinear]:
        """In the host's memory."""
        wanted, encodings = {}, {}
        for info in infos:
            weight = self.store[info.weight]
            parts = weight.parts if isinstance(weight, Quantized) else {"weight": weight}
            wanted[info] = parts | (
                {"bias": self.store[info.bias]} if info.bias in self.store else {}
            )
            encodings[info] = weight.encoding if isinstance(weight, Quantized) else None
        values = pull([entry for parts in wanted.values() for entry in parts.values()])
        return {
            info: ReferenceLinear({name: next(values) for name in parts}, encodings[info])
            for info, parts in wanted.items()
        }

    def _checked_layer(self, index: int, weights: LayerWeights) -> Layer:
        """The first float layer of each build is compared with transformers' own."""
        build = frozenset(name for name, _ in self._empty[index].named_modules())
        with self.trying():
            if build not in self._checked and not any(
                each.encoding for each in weights.linears.values()
            ):
                self._checked.add(build)
                check_layer(
                    trial := self._layer(index, weights, torch.float32, False),
                    self._empty[index],
                    self.probe,
                )
                trial.close()
            return self._layer(index, weights, self.dtype)

    def _layer(
        self, index: int, weights: LayerWeights, dtype: torch.dtype, rounds_kv: bool = True
    ) -> Layer:
        name, infos = f"{self._table.layers}.{index}", self._table.by_layer[index]
        layer = Layer(index, name, self._empty[index], infos, weights, dtype)
        layer.tracks_products = self.model.dtype == torch.float16
        if (kv := KV.get(self.store)) and index in self._table.attention:
            rounding = {}
            for which in "kv" if rounds_kv else ():
                scales = self.store[kv_scale(index, which)].read().to(self.budget.device)
                scales = (
                    scales if len(scales.unique()) > 1 else scales[:1]
                )  # layers may differ in their heads
                rounding[which] = partial(on_grid, grid=kv.grid, scale=scales[:, None, None])
            layer.tap(self._table.attention[index].live, rounding)
        return layer

    def _read(self, index: int) -> LayerWeights:
        infos = [
            info
            for info in self._table.by_layer[index]
            if info.kind in ("linear", "expert") and info.live
        ]
        prefix, ours = f"{self._table.layers}.{index}.", {info.live for info in infos}
        others = {
            key: self._value(prefix + key, like, torch.device("cpu"))
            for key, like in self._empty[index].state_dict().items()
            if prefix + key in self._keys and prefix + key not in ours
        }
        return LayerWeights(self._linears(infos), others)

    def _entries_by_key(self) -> dict[str, list[Entry]]:
        """The store's tensors by their keys in transformers. A fused one has several."""
        embedding = self.store[self._table.embedding.weight]
        # Each batch looks rows up all over the embedding, which would be rounded or unpacked again every time.
        held = _in_memory(embedding) if isinstance(embedding, Quantized) else embedding

        def entry_of(name: str) -> Entry:
            return held if self.store[name] is embedding else self.store[name]

        keys = defaultdict(list)
        for info in self._table.weights:
            if info.live and info.kind != "expert":
                keys[info.live].append(entry_of(info.weight))
        keys.update({key: [entry_of(name)] for key, name in self._table.ties.items()})
        keys.update(
            {
                key: [self.store[name] for name in c.sources]
                for key, c in self._table.conversions.items()
            }
        )
        return dict(keys)

    def _value(self, key: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        if conversion := self._table.conversions.get(key):
            value = conversion.compute(*pull(self._keys[key]))
        else:
            value = concat(self._keys[key]).read()
            owner = self._whole.get_submodule(key.rpartition(".")[0])
            value = value.T if value.ndim == 2 and is_transposed_linear(owner) else value
        return value.to(device).to(like.dtype)

    def _fill_outside(self) -> None:
        """Buffers that no checkpoint holds, such as rotary frequencies, are computed. The rest is read when used."""
        whole, device = self._whole, self.budget.device
        for key, buffer in list(whole.named_buffers(remove_duplicate=False)):
            if key not in self._keys and buffer.is_meta:
                set_tensor(whole, key, torch.zeros_like(buffer, device=device))
        for parameter in whole.parameters():
            parameter._is_hf_initialized = (
                True  # as transformers marks what it has loaded, so that it is passed over
            )
        with quietly(), torch.random.fork_rng(devices=[]):
            whole.initialize_weights()
        of_tower = {info.live for info in self._table.stacks["tower"]}
        for key, like in whole.state_dict().items():
            if key in self._keys and not key.startswith(f"{self._table.layers}."):
                table = (
                    None if key in self._table.conversions or like.ndim != 2 else self._keys[key][0]
                )
                load = partial(self._value, key, like, device)
                # A tower is read again for each sample, so that memory follows one of its weights.
                set_tensor(
                    whole,
                    key,
                    LazyWeight(like, device, load if key in of_tower else cache(load), table),
                )
            elif (
                self._table.lacks_tower
                and like.is_meta
                and not key.startswith(f"{self._table.layers}.")
            ):
                # Text never reaches it, but a model asks its first parameter for its device.
                set_tensor(
                    whole,
                    key,
                    LazyWeight(like, device, partial(torch.zeros, like.shape, device=device)),
                )


def _in_memory(weight: Quantized) -> Quantized:
    values = pull(list(weight.parts.values()))
    return Quantized(weight.encoding, {name: Entry.of(next(values)) for name in weight.parts})
