"""The memory that a pass over the model may use, and an estimate of what it will.

*Sums* are the moments that a pass adds up over its batches. A *table* of weights is the embedding
or the head, with a row for each token of the vocabulary. `has_vectors` says that some encoding has
a grid of vectors, as the IQ2 and IQ3 types do, whose search takes more memory.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from pipeline.context import Context
from pipeline.devices import has_own_memory
from pipeline.lazy import torch
from pipeline.system import total_memory
from pipeline.work import Cost, Estimate
from stages.data.samples import BATCH_TOKENS, Samples
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.numerics.device_check import checked
from stages.numerics.gptq import PIECE_ROWS, PIECE_WEIGHTS
from stages.numerics.moments import Moments, Target
from stages.numerics.rounding import GPU_CHUNK, SEARCH_CHUNK
from stages.numerics.vectors import COMPARED_COSTS
from stages.passes.method import EXPERTS_PER_REQUEST, Method
from stages.runtime.hidden_states import MemoryBudget

LIBRARY_BYTES = 330_000_000  # transformers and a tokenizer
KERNEL_BYTES = 120_000_000  # numba and LLVM
CONTEXT_BYTES = 700_000_000  # that CUDA itself takes of the GPU's memory
ASSUMED_CARD_BYTES = 24_000_000_000  # in a plan for a GPU that is not there
SUMS_SHARE = 1 / 3  # of a card. Sums that would take more are kept in RAM
RAM_SHARE = 1 / 3  # of the machine's memory, for the hidden states that do not stay on a GPU
# The room for the moments of the experts that are solved at once, by type of device.
EXPERT_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31, "mps": 1 << 29}
TABLE_RUN = 1 << 23  # weights of a table that are solved at a time
LOGITS = 1 << 24  # that are held at a time
_LONGEST_RUN = 1024  # see `run_length`
_EXPERT_RUN = 128  # one expert sees too few tokens to tell more


def outputs_of(info: WeightInfo) -> str:
    """The name under which the moments of the gradients at a weight's outputs are kept.

    The down projections of a layer's experts all write to the residual stream, so they share one
    name and their gradients are pooled.
    """
    if info.kind == "expert" and info.part == "down":
        return f"{info.live}.down"
    return info.name


def run_length(info: WeightInfo) -> int:
    """The size of the diagonal blocks that are kept of G, the moments of a weight's gradients.

    A *run* is the neighbouring outputs of one block, and its length divides their number. The whole
    of G [outputs, outputs] would take more room than the weights. See `gradient_sums.py`.
    """
    if info.kind == "expert" and outputs_of(info) == info.name:  # its gradients are not pooled
        longest = _EXPERT_RUN
    elif info.kind in ("linear", "expert"):
        longest = _LONGEST_RUN
    else:
        longest = 1
    length = longest
    while info.shape[0] % length:
        length -= 1
    return length


def experts_together(hidden: int, width: int, device: str) -> int:
    """How many experts are solved at once: as many of a request's as have room in EXPERT_BYTES.

    The number is halved until their sums fit. `width` is an expert's intermediate size.
    """
    bytes_each = 16 * (hidden + width) ** 2
    together = EXPERTS_PER_REQUEST
    while together > 1 and together * bytes_each > EXPERT_BYTES[device]:
        together //= 2
    return together


def rows_of_logits(vocab: int) -> int:
    """For how many tokens the logits are computed at a time."""
    return max(64, LOGITS // vocab)


def layers_with_saved_streams(ctx: Context, model: Model) -> list[int]:
    """The layers whose inputs the solver caches.

    The states at one layer take the room of several layers' solutions, so they are kept at two, and
    late.
    """
    count = model.table.sizes.layers
    if not ctx.settings.cache.enabled or count < 8:
        return []
    return [count // 2, 3 * count // 4]


def output_moment_bytes(sets: Sequence[Sequence[WeightInfo]]) -> int:
    """The bytes of the moments of the gradients at some weights' outputs."""
    distinct = {outputs_of(info): info for info in chain.from_iterable(sets)}
    return 4 * sum(info.shape[0] * run_length(info) for info in distinct.values())


def sensitivity_sums(sets: Sequence[Sequence[WeightInfo]]) -> int:
    """The bytes of the moments of some sets' inputs, and of the gradients at their outputs."""
    input_moment_bytes = 4 * sum(infos[0].shape[1] ** 2 for infos in sets)
    return output_moment_bytes(sets) + input_moment_bytes


def budget_for(ctx: Context) -> MemoryBudget:
    """The memory that a pass may use for its hidden states and its sums."""
    on_device = ctx.settings.memory.hidden_gb * 1e9
    # All processes must keep their sums alike to add them up, so the smallest card decides.
    for_sums = min(ctx.peers.gather(_room_for_sums(ctx)))
    return MemoryBudget(
        on_device, ctx.scratch, checked(ctx.device), in_ram=_ram_for_states(ctx), for_sums=for_sums
    )


def _room_for_sums(ctx: Context) -> float:
    if not has_own_memory(ctx.settings.device_type):
        return math.inf
    if ctx.settings.lacks_its_gpu:
        return SUMS_SHARE * ASSUMED_CARD_BYTES
    return float(SUMS_SHARE * torch.cuda.get_device_properties(ctx.device).total_memory)


def _ram_for_states(ctx: Context) -> float:
    if not has_own_memory(ctx.settings.device_type):
        return 0
    if ctx.settings.memory.ram_gb is not None:
        return ctx.settings.memory.ram_gb * 1e9
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return RAM_SHARE * total_memory() / processes


def _chunk(elements: float, device: str) -> float:
    """How many of that many elements are worked on at a time."""
    return min(elements, SEARCH_CHUNK if device == "cpu" else GPU_CHUNK)


def search_bytes(weights: float, has_vectors: bool, device: str) -> float:
    """What a search for the scales of that many weights takes, besides the weights."""
    total = 32 * _chunk(weights, device)
    if has_vectors and device != "cpu":
        total += min(14 * COMPARED_COSTS, 1280 * weights)  # a weight has up to 128 costs to compare
    return total


def rounding_gpu_bytes(weights: int, has_vectors: bool, ctx: Context) -> int:
    """The GPU memory for rounding tensors of that many weights while the files are written.

    Each worker holds one such tensor.
    """
    if ctx.settings.device_type == "cpu":
        return 0
    per_worker = 6 * weights + search_bytes(weights, has_vectors, "cuda")
    return int(CONTEXT_BYTES + ctx.settings.workers * per_worker)


def placed(ctx: Context, model: Model, computing: float, layer: int, waiting: float = 0) -> Cost:
    """The cost of holding `computing` bytes on the device, and `waiting` bytes on the host.

    Beside a GPU, the host also holds two tables, or two layers of `layer` weights each.
    """
    if ctx.settings.device_type == "cpu":
        return Cost(memory=int(LIBRARY_BYTES + computing + waiting))
    table = model.vocab * model.table.sizes.hidden
    reading = 2 * max(layer, table) * model.dtype.itemsize
    return Cost(
        memory=int(LIBRARY_BYTES + reading + waiting), gpu_memory=int(CONTEXT_BYTES + computing)
    )


@dataclass(frozen=True)
class Footprint:
    """Estimates the memory and scratch disk of each kind of pass, a public method for each.

    Sizes are bytes, and a bare factor of 4 is the size of a float32. Names that end in `weight` or
    `weights` count elements.
    """

    ctx: Context
    model: Model
    samples: Samples

    def forward(self, seconds: Estimate) -> Cost:
        computing = self._stored_layer + self._running + 4 * self._largest_weight
        cost = self._pass_cost(per_token=4 * self._hidden, computing=computing)
        return replace(cost, seconds=seconds)

    def tower(self, seconds: Estimate) -> Cost:
        """The tower's pass holds one sample's pixels and activations, and one weight."""
        pictures = self.samples.pictures
        vision = self.model.live_config().vision_config
        largest_weight = max(math.prod(info.shape) for info in self.model.table.stacks["tower"])
        activations = 4 * pictures.patches * (8 * vision.hidden_size + 3 * vision.intermediate_size)
        computing = activations + 8 * largest_weight + 4 * pictures.pixel_bytes
        cost = placed(self.ctx, self.model, computing, layer=0)
        features_per_token = 4 * self._hidden * (1 + self._added_states)
        return replace(
            cost, seconds=seconds, cached=lambda: features_per_token * pictures.all_tokens
        )

    def evaluate(self, has_vectors: bool, seconds: Estimate) -> Cost:
        """Scoring widens each quantized layer to float32, and then both models' heads."""
        largest = self._largest_weight
        layer: float = self._stored_layer + 4 * self._dense_weights + self._running + 8 * largest
        if self._device != "cpu":  # where the next layer's scales may be searched meanwhile
            layer += 6 * largest + search_bytes(largest, has_vectors, self._device)
        heads = 12 * self._head_weights + self._logits(copies=6) + self._running
        embedding = 1.5 * self._head_weights
        cost = self._pass_cost(
            per_token=4 * self._hidden, computing=max(layer, heads), waiting=embedding
        )
        return replace(cost, seconds=seconds)

    def sensitivity(self, seconds: Estimate) -> Cost:
        """The way back needs every layer's input, and holds one layer's sums."""
        table = self.model.table
        sets_by_layer = defaultdict(list)
        for infos in table.input_sets:
            sets_by_layer[infos[0].layer].append(infos)
        largest_sums = max(map(sensitivity_sums, sets_by_layer.values()), default=0)
        held, waiting = self._split(largest_sums)

        # Autograd keeps a layer's activations, and each one has a gradient.
        activations = (1.5 + self._choices) * self._running + 8 * self._largest_weight
        if self._device != "cpu":  # where attention is not fused in this pass
            activations += 16 * self._batch_tokens * table.sizes.heads * self.samples.longest
        factoring = 4 * self._widest**2 + 8 * _chunk(self._widest**2, self._device)
        layer = self._stored_layer + held + max(activations, factoring)

        predictions = 4 * self._head_weights + self._logits(copies=10) + self._running
        ends = 4 * self._head_weights + 16 * self._hidden**2
        cost = self._pass_cost(
            per_token=4 * self._hidden * (table.sizes.layers + 2),
            computing=ends + max(layer, predictions),
            waiting=waiting,
        )
        return replace(cost, seconds=seconds)

    def solve(self, method: Method, has_vectors: bool, seconds: Estimate) -> Cost:
        """The solver needs what its costliest step does.

        A step holds its sums while batches run, and then while it solves.
        """
        states = 4 if method.drift else 2  # an input and an output for each stream
        if self.model.table.sizes.experts:
            states += 3
        widest_bytes = 6 if method.drift else 4
        per_token = 4 * self._hidden * states + widest_bytes * self._widest
        layer: float = self._stored_layer
        if method.sequential:
            layer += 1.5 * self._layer_weights
        running = 4 * self._dense_weights + self._running + 8 * self._largest_weight

        needs = []
        for outputs, inputs, count in self._steps():
            target: Target = min(outputs, inputs) if method.drift else None
            held, waiting = self._split(count * Moments.size(inputs, target))
            solving = self._solving(outputs, inputs, count, method, has_vectors)
            computing = layer + held + max(running, solving)
            needs.append(self._pass_cost(per_token, computing, waiting + KERNEL_BYTES))
        return Cost(
            memory=max(need.memory for need in needs),
            gpu_memory=max(need.gpu_memory for need in needs),
            scratch=max(need.scratch for need in needs),
            seconds=seconds,
        )

    def _solving(
        self, outputs: int, inputs: int, count: int, method: Method, has_vectors: bool
    ) -> float:
        """What it takes to solve `count` matrices [outputs, inputs] at once."""
        weights = count * outputs * inputs
        factors = 4 * count * inputs**2
        # The drift has factors of its own, and after it the descent multiplies the sweep's out.
        if method.drift or method.tokens:
            factors *= 2
        weights_and_solutions = (11 if method.drift else 6) * weights
        piece = min(weights, max(PIECE_WEIGHTS[self._device], count * PIECE_ROWS * inputs))
        piece_copies = 11 if method.tokens else 7
        search = search_bytes(piece, has_vectors, self._device)
        return factors + weights_and_solutions + 4 * piece_copies * piece + search

    def _steps(self) -> set[tuple[int, int, int]]:
        """For each shape of step: its outputs, its inputs, and how many are solved at once."""
        table = self.model.table
        together = experts_together(self._hidden, table.sizes.ffn, self._device)
        experts = min(table.sizes.experts, together)
        head_rows = min(self.model.vocab, max(TABLE_RUN // self._hidden, self._hidden))
        steps = {(head_rows, self._hidden, 1)}
        for members in table.fused_sets:
            outputs = sum(info.shape[0] for info in members)
            count = experts if members[0].kind == "expert" else 1
            steps.add((outputs, members[0].shape[1], count))
        return steps

    def _pass_cost(self, per_token: int, computing: float, waiting: float = 0) -> Cost:
        """The cost of a pass that keeps `per_token` bytes of hidden states for each token."""
        # What the tower adds between the layers is kept in up to two streams.
        added = 2 * 4 * self._hidden * self._added_states * self.samples.pictures.all_tokens
        states = self.samples.all_tokens * per_token + added
        on_device = min(states, self.ctx.settings.memory.hidden_gb * 1e9)
        in_ram = min(states - on_device, _ram_for_states(self.ctx))
        needs = placed(
            self.ctx,
            self.model,
            computing=on_device + computing,
            layer=self._layer_weights,
            waiting=waiting + in_ram,
        )
        return replace(needs, scratch=int(states - on_device - in_ram))

    def _split(self, sums: int) -> tuple[float, float]:
        """What the device holds of some sums, and what waits in RAM."""
        if sums <= _room_for_sums(self.ctx):
            return sums, 0
        return 0, sums

    def _logits(self, copies: int) -> int:
        """The bytes of some copies of the logits that are held at a time."""
        vocab = self.model.vocab
        most = max(LOGITS, 64 * vocab)
        return 4 * copies * min(most, self._batch_tokens * vocab)

    @property
    def _device(self) -> str:
        return self.ctx.settings.device_type

    @property
    def _hidden(self) -> int:
        return self.model.table.sizes.hidden

    @property
    def _added_states(self) -> int:
        """How many of the tower's outputs are added between the language model's layers."""
        config = self.model.source_config or {}
        vision = config.get("vision_config") or {}
        return len(vision.get("deepstack_visual_indexes") or ())

    @property
    def _choices(self) -> float:
        """Half the number of experts that a token goes through."""
        experts = self.model.table.sizes.experts
        if not experts:
            return 0
        return experts * self.model.routed_share / 2

    @property
    def _batch_tokens(self) -> int:
        return min(self.samples.all_tokens, max(BATCH_TOKENS[self._device], self.samples.longest))

    @property
    def _running(self) -> int:
        """The activations of a batch, and what a product of them with themselves takes."""
        activations = 4 * self._batch_tokens * 6 * (self._hidden + self._widest)
        product = 4 * self._widest * min(self._widest, 2048)
        return activations + product

    @property
    def _head_weights(self) -> int:
        return self.model.vocab * self._hidden

    @property
    def _stored_layer(self) -> int:
        """The largest layer's bytes in the model's dtype."""
        return self._layer_weights * self.model.dtype.itemsize

    @cached_property
    def _widest(self) -> int:
        """The largest number of inputs that a linear layer has."""
        widths = [members[0].shape[1] for members in self.model.table.fused_sets]
        return max(widths, default=self._hidden)

    @cached_property
    def _layer_weights(self) -> int:
        """The most weights that a layer has."""
        return max(_elements(infos) for infos in self._layers)

    @cached_property
    def _dense_weights(self) -> int:
        """The most weights that a layer has without its routed experts."""
        counts = []
        for infos in self._layers:
            dense = [info for info in infos if info.kind != "expert"]
            counts.append(_elements(dense))
        return max(counts)

    @cached_property
    def _largest_weight(self) -> int:
        return max(math.prod(info.shape) for info in chain.from_iterable(self._layers))

    @property
    def _layers(self) -> list[list[WeightInfo]]:
        table = self.model.table
        return [table.by_layer[index] for index in range(table.sizes.layers)]


def _elements(infos: Sequence[WeightInfo]) -> int:
    return sum(math.prod(info.shape) for info in infos)
