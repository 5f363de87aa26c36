"""Runs the model in a store one layer at a time, for every pass and for `verify`."""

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
    """Builds a store's layers, and runs what comes before and after them.

    `probe` is a short batch for trials. While `layers` yields a layer, the probe is at that layer's
    input, and afterwards past the last. So `layers` can be gone through only once.
    """

    def __init__(
        self, store: Store, budget: MemoryBudget, dtype: torch.dtype = torch.float32
    ) -> None:
        """Products run in `dtype`."""
        self.store = store
        self.budget = budget
        self.dtype = dtype
        self.model = whole_model_of(store)
        self._table = self.model.table
        # A layer's *build* is the set of its modules' names.
        self._checked_builds: set[frozenset[str]] = set()
        finish_work(list(store.values()))
        self._entries = self._entries_by_key()
        self._whole = self.model.empty()
        self._empty_layers = list(self._whole.get_submodule(self._table.layers))
        ids = self._probe_ids()
        with self.trying():
            self._fill_outside()
            self._outer = OuterModel(self._whole, self._table.layers, budget.device, ids)
            # A short batch that goes through each layer before the real ones do.
            unlimited = MemoryBudget(float("inf"), None, budget.device)
            self.probe = self._outer.start({0: ids}, unlimited)

    def _probe_ids(self) -> torch.Tensor:
        """Shuffled token ids [samples, length], without the first three of the vocabulary."""
        samples, length = PROBE_SHAPE
        generator = torch.Generator().manual_seed(0)
        ids = torch.randperm(samples * length, generator=generator).view(samples, -1) + 3
        return ids[:, : self.model.positions] % self.model.vocab

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Turns what the model's own code raises meanwhile into `CannotRun`.

        Such an error says that the model does not fit the way in which we run it.
        """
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
                f"quantkiln cannot run this {self.model.model_type} a layer at a time: "
                f"{cause(error)}. That is our limit. What needs no data takes the model: "
                "recipe=fp8, or recipe=gptq quant.effort=round."
            ) from error

    def embed(
        self,
        batches: Mapping[int, torch.Tensor],
        seen: Mapping[int, Callable[[], Seen]] | None = None,
    ) -> LayerInputs:
        """The first layer's inputs for batches of token ids [samples, length].

        For each batch with pictures, `seen` has a function that reads the vision tower's output.
        """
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
            after = first_of(layer.run(self.probe, 0))
            if not torch.allclose(after, before, rtol=1e-3, atol=1e-3, equal_nan=True):
                raise ValueError(
                    f"layer {layer.index} computes something else while its attention is watched"
                )

    def layers(self) -> Iterator[Layer]:
        """Yields the layers in order, and takes the probe through them.

        Each is closed when the next is asked for. For a GPU, the next one is read into RAM
        meanwhile.
        """
        count = self._table.sizes.layers
        reads_ahead = self.budget.device.type == "cuda"
        with ThreadPoolExecutor(1) as reader:
            coming = None
            for index in range(count):
                weights = coming.result() if coming else self._read(index)
                layer = self._checked_layer(index, weights.to(self.budget.device))
                del weights
                coming = None
                if reads_ahead and index + 1 < count:
                    coming = reader.submit(self._read, index + 1)
                with self.trying():
                    # This runs first, as the caller may change the layer's weights.
                    probed = layer.run(self.probe, 0)
                yield layer
                self.probe.advance(index, 0, probed)
                layer.close()

    def layer(self, index: int) -> Layer:
        """Builds a layer again, after `layers` has passed it. The caller closes it."""
        return self._layer(index, self._read(index).to(self.budget.device), self.dtype)

    def twin(self, layer: Layer) -> Layer:
        """A second layer with the same tensors, whose weights can be replaced independently."""
        return self._layer(layer.index, LayerWeights(layer.weights, layer.others), self.dtype)

    def head_inputs(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        """The head's inputs [tokens, width] for a batch that has passed the last layer."""
        with self.trying():
            return self._outer.head_inputs(inputs, number)

    def logits(
        self, head_inputs: torch.Tensor, watch: Callable[[torch.Tensor], object] = id
    ) -> torch.Tensor:
        """The logits [tokens, vocab]. `watch` is shown them before any scale or cap."""
        with self.trying():
            return self._outer.logits(head_inputs, watch)

    def embedding_multiplier(self) -> float:
        """The factor between the embedding's rows and the first hidden states.

        It is fitted to the probe by least squares, and is 1 if the two differ in width.
        """
        ids = self.probe.ids[0]
        embedding = self.store[self._table.embedding.weight]
        first_rows = rows_of(embedding, torch.arange(int(ids.max()) + 1))
        rows = first_rows[ids].float()
        hidden = self.embed({0: ids}).hidden[0].cpu()
        if hidden.shape != rows.shape:
            return 1
        return float((hidden * rows).sum() / rows.square().sum().clamp(min=1e-30))

    def _linears(self, infos: list[WeightInfo]) -> dict[WeightInfo, ReferenceLinear]:
        """Reads linear layers into the host's memory, all in one pull."""
        entries: dict[WeightInfo, dict[str, Entry]] = {}
        encodings = {}
        for info in infos:
            weight = self.store[info.weight]
            if isinstance(weight, Quantized):
                entries[info] = dict(weight.parts)
                encodings[info] = weight.encoding
            else:
                entries[info] = {"weight": weight}
            if info.bias in self.store:
                entries[info]["bias"] = self.store[info.bias]

        all_entries: list[Entry] = []
        for parts in entries.values():
            all_entries.extend(parts.values())
        values = pull(all_entries)
        linears = {}
        for info, parts in entries.items():
            tensors = {}
            for name in parts:
                tensors[name] = next(values)
            linears[info] = ReferenceLinear(tensors, encodings.get(info))
        return linears

    def _checked_layer(self, index: int, weights: LayerWeights) -> Layer:
        """Builds a layer. The first float one of each build is compared with transformers' own."""
        empty = self._empty_layers[index]
        build = frozenset(name for name, _ in empty.named_modules())
        is_float = not any(linear.encoding for linear in weights.linears.values())
        with self.trying():
            if is_float and build not in self._checked_builds:
                self._checked_builds.add(build)
                trial = self._layer(index, weights, torch.float32, rounds_kv=False)
                check_layer(trial, empty, self.probe)
                trial.close()
            return self._layer(index, weights, self.dtype)

    def _layer(
        self, index: int, weights: LayerWeights, dtype: torch.dtype, rounds_kv: bool = True
    ) -> Layer:
        name = f"{self._table.layers}.{index}"
        infos = self._table.by_layer[index]
        layer = Layer(index, name, self._empty_layers[index], infos, weights, dtype)
        layer.tracks_products = self.model.dtype == torch.float16
        kv = KV.get(self.store)
        if kv and index in self._table.attention:
            rounding = {}
            if rounds_kv:
                for which in ("k", "v"):
                    scale = self._kv_scale(index, which)
                    rounding[which] = partial(on_grid, grid=kv.grid, scale=scale)
            layer.tap(self._table.attention[index].live, rounding)
        return layer

    def _kv_scale(self, index: int, which: str) -> torch.Tensor:
        """The scales [heads, 1, 1] of a layer's k or v, or just one if all are equal."""
        scales = self.store[kv_scale(index, which)].read().to(self.budget.device)
        # A single scale also fits a layer that has another number of KV heads.
        if len(scales.unique()) <= 1:
            scales = scales[:1]
        return scales[:, None, None]

    def _read(self, index: int) -> LayerWeights:
        """Reads a layer's tensors into the host's memory."""
        linears = []
        for info in self._table.by_layer[index]:
            if info.kind in ("linear", "expert") and info.live:
                linears.append(info)
        linear_keys = {info.live for info in linears}
        others = {}
        for inner_key, like in self._empty_layers[index].state_dict().items():
            key = f"{self._table.layers}.{index}.{inner_key}"
            if key in self._entries and key not in linear_keys:
                others[inner_key] = self._value(key, like, torch.device("cpu"))
        return LayerWeights(self._linears(linears), others)

    def _entries_by_key(self) -> dict[str, list[Entry]]:
        """The store's tensors by their keys in transformers. A fused one has several."""
        embedding = self.store[self._table.embedding.weight]
        # Each batch looks rows up all over the embedding, which would be rounded or unpacked again
        # every time.
        held = _in_memory(embedding) if isinstance(embedding, Quantized) else embedding

        def entry_of(name: str) -> Entry:
            return held if self.store[name] is embedding else self.store[name]

        entries = defaultdict(list)
        for info in self._table.weights:
            if info.live and info.kind != "expert":
                entries[info.live].append(entry_of(info.weight))
        for key, name in self._table.ties.items():
            entries[key] = [entry_of(name)]
        for key, conversion in self._table.conversions.items():
            entries[key] = [self.store[name] for name in conversion.sources]
        return dict(entries)

    def _value(self, key: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Reads the tensor that transformers has under `key`, in the dtype of `like`."""
        if conversion := self._table.conversions.get(key):
            value = conversion.compute(*pull(self._entries[key]))
        else:
            value = concat(self._entries[key]).read()
            module_name, _, _ = key.rpartition(".")
            owner = self._whole.get_submodule(module_name)
            if value.ndim == 2 and is_transposed_linear(owner):
                value = value.T
        return value.to(device).to(like.dtype)

    def _fill_outside(self) -> None:
        """Fills the model outside its layers, with weights that are read only when used."""
        self._compute_buffers()
        device = self.budget.device
        tower_keys = {info.live for info in self._table.stacks["tower"]}
        for key, like in self._whole.state_dict().items():
            if key.startswith(f"{self._table.layers}."):
                continue
            if key in self._entries:
                table = None
                if like.ndim == 2 and key not in self._table.conversions:
                    table = self._entries[key][0]
                load: Callable[[], torch.Tensor] = partial(self._value, key, like, device)
                # A tower is read again for each sample, so that memory follows one of its weights.
                if key not in tower_keys:
                    load = cache(load)
                set_tensor(self._whole, key, LazyWeight(like, device, load, table))
            elif self._table.lacks_tower and like.is_meta:
                # Text never reaches it, but a model asks its first parameter for its device.
                zeros = partial(torch.zeros, like.shape, device=device)
                set_tensor(self._whole, key, LazyWeight(like, device, zeros))

    def _compute_buffers(self) -> None:
        """Has transformers compute the buffers that no checkpoint holds, as rotary frequencies."""
        whole = self._whole
        for key, buffer in list(whole.named_buffers(remove_duplicate=False)):
            if key not in self._entries and buffer.is_meta:
                set_tensor(whole, key, torch.zeros_like(buffer, device=self.budget.device))
        # transformers marks what it has loaded in this way, and passes over it.
        for parameter in whole.parameters():
            parameter._is_hf_initialized = True
        with quietly(), torch.random.fork_rng(devices=[]):
            whole.initialize_weights()


def _in_memory(weight: Quantized) -> Quantized:
    """The same weight, with its parts computed once and held."""
    values = pull(list(weight.parts.values()))
    parts = {}
    for name in weight.parts:
        parts[name] = Entry.of(next(values))
    return Quantized(weight.encoding, parts)
