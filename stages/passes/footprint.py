"""The memory that a pass over the model may use, and an estimate of what it will."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
EXPERT_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31, "mps": 1 << 29}
TABLE_RUN = 1 << 23  # weights of a table that are solved at a time
LOGITS = 1 << 24  # that are held at a time
_LONGEST_RUN, _EXPERT_RUN = 1024, 128  # one expert sees too few tokens to tell more


def outputs_of(info: WeightInfo) -> str:
    """Names a layer's outputs. A layer's experts all write to the same ones, so their gradients are pooled."""
    return f"{info.live}.down" if (info.kind, info.part) == ("expert", "down") else info.name


def run_length(info: WeightInfo) -> int:
    """Outputs are related to each other in runs of this many. All with all would take more room than the weights."""
    is_starved = info.kind == "expert" and outputs_of(info) == info.name
    longest = (
        _EXPERT_RUN if is_starved else _LONGEST_RUN if info.kind in ("linear", "expert") else 1
    )
    return next(size for size in range(longest, 0, -1) if info.shape[0] % size == 0)


def experts_together(hidden: int, width: int, device: str) -> int:
    """How many are solved in one batch: a share of a request's experts, whose sums fit in EXPERT_BYTES."""
    together = EXPERTS_PER_REQUEST
    while together > 1 and together * 16 * (hidden + width) ** 2 > EXPERT_BYTES[device]:
        together //= 2
    return together


def layers_with_saved_streams(ctx: Context, model: Model) -> list[int]:
    """The states at one layer take the room of several layers' solutions, so they are kept at two, and late."""
    count = model.table.sizes.layers
    return [count // 2, 3 * count // 4] if ctx.settings.cache.enabled and count >= 8 else []


def sensitivity_sums(sets: Sequence[Sequence[WeightInfo]]) -> int:
    """The bytes of the moments of some sets' inputs, and of the gradients at their weights' outputs."""
    distinct = {outputs_of(info): info for infos in sets for info in infos}
    of_outputs = sum(info.shape[0] * run_length(info) for info in distinct.values())
    return 4 * (of_outputs + sum(infos[0].shape[1] ** 2 for infos in sets))


def budget_for(ctx: Context) -> MemoryBudget:
    """All processes must keep their sums alike to add them up, so the smallest card decides."""
    on_device, for_sums = (
        ctx.settings.memory.hidden_gb * 1e9,
        min(ctx.peers.gather(_room_for_sums(ctx))),
    )
    return MemoryBudget(on_device, ctx.scratch, checked(ctx.device), _ram_for_states(ctx), for_sums)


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


def search_bytes(weights: float, has_vectors: bool, device: str) -> float:
    """What a search for the scales of that many weights takes, besides the weights."""
    if device == "cpu":
        return 32 * min(weights, SEARCH_CHUNK)
    of_vectors = min(14 * COMPARED_COSTS, 1280 * weights)  # a weight has up to 128 costs to compare
    return 32 * min(weights, GPU_CHUNK) + of_vectors * has_vectors


def rounding_gpu_bytes(weights: int, has_vectors: bool, ctx: Context) -> int:
    """For rounding tensors of that many weights while the files are written, with each worker at one."""
    if ctx.settings.device_type == "cpu":
        return 0
    return int(
        CONTEXT_BYTES
        + ctx.settings.workers * (6 * weights + search_bytes(weights, has_vectors, "cuda"))
    )


def placed(ctx: Context, model: Model, computing: float, layer: int, waiting: float = 0) -> Cost:
    """Beside a GPU, the host holds what is `waiting`, and two layers' weights or two tables."""
    if ctx.settings.device_type == "cpu":
        return Cost(memory=int(LIBRARY_BYTES + computing + waiting))
    reading = 2 * max(layer, model.vocab * model.table.sizes.hidden) * model.dtype.itemsize
    return Cost(
        memory=int(LIBRARY_BYTES + reading + waiting), gpu_memory=int(CONTEXT_BYTES + computing)
    )


@dataclass(frozen=True)
class Footprint:
    """Each public method gives the cost of one kind of pass, with its memory and scratch disk. Sizes are bytes."""

    ctx: Context
    model: Model
    samples: Samples

    def forward(self, seconds: Estimate) -> Cost:
        computing = self._stored_layer + self._running + 4 * self._largest_weight
        return replace(self._of_pass(4 * self._hidden, computing), seconds=seconds)

    def tower(self, seconds: Estimate) -> Cost:
        """It holds one sample's pixels and activations, and one weight."""
        pictures, vision = self.samples.pictures, self.model.live_config().vision_config
        largest_weight = max(math.prod(info.shape) for info in self.model.table.stacks["tower"])
        activations = 4 * pictures.patches * (8 * vision.hidden_size + 3 * vision.intermediate_size)
        cost = placed(
            self.ctx, self.model, activations + 8 * largest_weight + 4 * pictures.pixel_bytes, 0
        )
        features = 4 * self._hidden * (1 + self._added_states)
        return replace(cost, seconds=seconds, cached=lambda: features * pictures.all_tokens)

    def evaluate(self, has_vectors: bool, seconds: Estimate) -> Cost:
        """A quantized layer is widened to float32. After the layers, both models' heads are."""
        layer: float = (
            self._stored_layer + 4 * self._dense_weights + self._running + 8 * self._largest_weight
        )
        if self._device != "cpu":  # where the next layer's scales may be searched meanwhile
            layer += 6 * self._largest_weight + search_bytes(
                self._largest_weight, has_vectors, self._device
            )
        heads = 12 * self._head_weights + self._logits(6) + self._running
        embedding = 1.5 * self._head_weights
        return replace(
            self._of_pass(4 * self._hidden, max(layer, heads), waiting=embedding), seconds=seconds
        )

    def sensitivity(self, seconds: Estimate) -> Cost:
        by_layer = defaultdict(list)
        for infos in self.model.table.input_sets:
            by_layer[infos[0].layer].append(infos)
        held, waiting = self._split(max(map(sensitivity_sums, by_layer.values()), default=0))
        # Autograd keeps a layer's activations, and each one has a gradient.
        activations = (1.5 + self._choices) * self._running + 8 * self._largest_weight
        if self._device != "cpu":  # where attention is not fused in this pass
            activations += (
                16 * self._batch_tokens * self.model.table.sizes.heads * self.samples.longest
            )
        layer = (
            self._stored_layer
            + held
            + max(activations, 4 * self._widest**2 + 8 * self._chunk(self._widest**2))
        )
        predictions = 4 * self._head_weights + self._logits(10) + self._running
        ends = 4 * self._head_weights + 16 * self._hidden**2
        per_token = 4 * self._hidden * (self.model.table.sizes.layers + 2)
        return replace(
            self._of_pass(per_token, ends + max(layer, predictions), waiting), seconds=seconds
        )

    def solve(self, method: Method, has_vectors: bool, seconds: Estimate) -> Cost:
        """The costliest step decides. It holds its sums while batches run, and then while it solves."""
        streams = (4 if method.drift else 2) + (
            3 if self.model.table.sizes.experts else 0
        )  # an input and an output
        per_token = 4 * self._hidden * streams + (6 if method.drift else 4) * self._widest
        layer = self._stored_layer + (1.5 * self._layer_weights if method.sequential else 0)
        running = 4 * self._dense_weights + self._running + 8 * self._largest_weight
        needs = []
        for outputs, inputs, count in self._steps():
            target: Target = min(outputs, inputs) if method.drift else None
            held, waiting = self._split(count * Moments.size(inputs, target))
            solving = self._solving(outputs, inputs, count, method, has_vectors)
            needs.append(
                self._of_pass(
                    per_token, layer + held + max(running, solving), waiting + KERNEL_BYTES
                )
            )
        return Cost(
            memory=max(need.memory for need in needs),
            gpu_memory=max(need.gpu_memory for need in needs),
            scratch=max(need.scratch for need in needs),
            seconds=seconds,
        )

    def _solving(
        self, outputs: int, inputs: int, count: int, method: Method, has_vectors: bool
    ) -> float:
        """The factors, the weights and their solutions, a piece in float32 copies, and a search for its scales."""
        weights = count * outputs * inputs
        piece = min(weights, max(PIECE_WEIGHTS[self._device], count * PIECE_ROWS * inputs))
        # The drift has factors of its own, and after it the descent multiplies the sweep's out.
        factors = 4 * count * inputs**2 * (2 if method.drift or method.tokens else 1)
        copies = 11 if method.tokens else 7
        search = search_bytes(piece, has_vectors, self._device)
        return factors + (11 if method.drift else 6) * weights + 4 * copies * piece + search

    def _steps(self) -> Iterator[tuple[int, int, int]]:
        """The outputs, the inputs and the number of the weights that are solved at once."""
        table = self.model.table
        experts = min(
            table.sizes.experts, experts_together(self._hidden, table.sizes.ffn, self._device)
        )
        yield min(self.model.vocab, max(TABLE_RUN // self._hidden, self._hidden)), self._hidden, 1
        yield from {
            (
                sum(info.shape[0] for info in members),
                members[0].shape[1],
                experts if members[0].kind == "expert" else 1,
            )
            for members in table.fused_sets
        }

    def _of_pass(self, per_token: int, computing: float, waiting: float = 0) -> Cost:
        """For a pass that keeps that many bytes of hidden states for each token."""
        added = (
            2 * 4 * self._hidden * self._added_states * self.samples.pictures.all_tokens
        )  # in up to two streams
        states = self.samples.all_tokens * per_token + added
        on_device = min(states, self.ctx.settings.memory.hidden_gb * 1e9)
        in_ram = min(states - on_device, _ram_for_states(self.ctx))
        needs = placed(
            self.ctx, self.model, on_device + computing, self._layer_weights, waiting + in_ram
        )
        return replace(needs, scratch=int(states - on_device - in_ram))

    def _split(self, sums: int) -> tuple[float, float]:
        """What the device holds of some sums, and what waits in RAM."""
        return (sums, 0) if sums <= _room_for_sums(self.ctx) else (0, sums)

    def _chunk(self, elements: float) -> float:
        return min(elements, SEARCH_CHUNK if self._device == "cpu" else GPU_CHUNK)

    def _logits(self, copies: int) -> int:
        return (
            4
            * copies
            * min(max(LOGITS, 64 * self.model.vocab), self._batch_tokens * self.model.vocab)
        )

    @property
    def _device(self) -> str:
        return self.ctx.settings.device_type

    @property
    def _hidden(self) -> int:
        return self.model.table.sizes.hidden

    @property
    def _added_states(self) -> int:
        """How many of the tower's outputs are added between the language model's layers."""
        vision = (self.model.source_config or {}).get("vision_config") or {}
        return len(vision.get("deepstack_visual_indexes") or ())

    @property
    def _choices(self) -> float:
        """The experts that a token goes through."""
        experts = self.model.table.sizes.experts
        return experts * self.model.routed_share / 2 if experts else 0

    @property
    def _batch_tokens(self) -> int:
        return min(self.samples.all_tokens, max(BATCH_TOKENS[self._device], self.samples.longest))

    @property
    def _running(self) -> int:
        """The activations of a batch, and what a product of them with themselves takes."""
        return 4 * self._batch_tokens * 6 * (self._hidden + self._widest) + 4 * self._widest * min(
            self._widest, 2048
        )

    @property
    def _head_weights(self) -> int:
        return self.model.vocab * self._hidden

    @property
    def _stored_layer(self) -> int:
        return self._layer_weights * self.model.dtype.itemsize

    @cached_property
    def _widest(self) -> int:
        """Of the linear layers' inputs."""
        return max(
            (members[0].shape[1] for members in self.model.table.fused_sets), default=self._hidden
        )

    @cached_property
    def _layer_weights(self) -> int:
        return max(sum(math.prod(info.shape) for info in infos) for infos in self._layers)

    @cached_property
    def _dense_weights(self) -> int:
        """Of a layer, without its routed experts."""
        return max(
            sum(math.prod(info.shape) for info in infos if info.kind != "expert")
            for infos in self._layers
        )

    @cached_property
    def _largest_weight(self) -> int:
        return max(math.prod(info.shape) for infos in self._layers for info in infos)

    @property
    def _layers(self) -> list[list[WeightInfo]]:
        table = self.model.table
        return [table.by_layer[index] for index in range(table.sizes.layers)]
