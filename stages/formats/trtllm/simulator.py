"""Runs rank files on the CPU as the engine would.

Each rank computes its share, and the shares are reduced. It works from config.json and the files
alone, and shares none of the writer's rules for splitting.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from stages.formats.trtllm.config import rotary_type, spec_of
from stages.formats.trtllm.reader import RankFiles
from stages.passes.simulation import Unmodelled

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}
_HEAD_ROWS = 4096  # of the head that are made float32 at a time
_QK_NORM_EPSILON = 1e-5  # the engine uses this, whatever the config's norm_epsilon is


class Simulator:
    """Computes in float32, with weights dequantized and activations left as they are."""

    def __init__(self, files: RankFiles) -> None:
        self.files = files
        self.spec = spec_of(files.config)
        self.layout = files.sharding.layout
        is_modelled = rotary_type(files.config) in (None, "linear", "dynamic", "llama3")
        if self.spec.activation not in _ACTIVATIONS or not is_modelled:
            raise Unmodelled("The CPU reader does not model this activation or rotary scaling.")
        # For each layer, its pipeline stage and its number there. If the layers do not divide
        # evenly, the first stages get one more each.
        self.places: list[tuple[int, int]] = []
        per_stage, spare = divmod(self.spec.layers, self.layout.pp)
        for stage in range(self.layout.pp):
            count = per_stage + 1 if stage < spare else per_stage
            self.places += [(stage, local) for local in range(count)]

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(ids)
        for index in range(self.spec.layers):
            hidden = self.layer(index, hidden)
        return self.head(hidden)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self._look_up("transformer.vocab_embedding", ids) * self.spec.embedding_multiplier
        if self.spec.rope_theta:
            return hidden
        return hidden + self._look_up("transformer.position_embedding", torch.arange(ids.shape[1]))

    def layer(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        stage, local = self.places[index]
        ranks = self._ranks(stage)
        layer = f"transformer.layers.{local}"
        feed_forward = self._experts if self.spec.experts else self._mlp
        halves = [
            ("input_layernorm", self._attention, "attention.dense"),
            ("post_layernorm", feed_forward, "mlp.proj"),
        ]
        for norm, block, last_projection in halves:
            shares = []
            for rank in ranks:
                normed = self._norm(rank, f"{layer}.{norm}", hidden)
                shares.append(block(rank, layer, normed))
            total = torch.stack(shares).sum(0)
            total = total + self._summed_bias(ranks, f"{layer}.{last_projection}")
            hidden = hidden + total * self.spec.residual_multiplier
        return hidden

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        shares = []
        for rank in self._ranks(self.layout.pp - 1):
            normed = self._norm(rank, "transformer.ln_f", hidden)
            head = self.files.tensors[rank].entries["lm_head.weight"]
            shares += [normed @ rows.float().T for rows in head.read().split(_HEAD_ROWS)]
        logits = torch.cat(shares, -1)[..., : self.spec.vocab]  # without the padding
        return logits / self.spec.logits_divisor

    def _ranks(self, stage: int) -> range:
        return range(stage * self.layout.tp, (stage + 1) * self.layout.tp)

    def _read(self, rank: int, name: str) -> torch.Tensor:
        return self.files.tensors[rank].entries[name].read()

    def _bias(self, rank: int, name: str) -> torch.Tensor:
        """Returns a module's bias, or 0 if it has none."""
        if f"{name}.bias" not in self.files.tensors[rank]:
            return torch.zeros(())
        return self._read(rank, f"{name}.bias").float()

    def _summed_bias(self, ranks: range, name: str) -> torch.Tensor | int:
        """Returns the bias of a projection whose outputs are summed over the ranks."""
        files = self.files
        is_added_by_all = files.algorithm.adds_bias_on_every_rank and files.quantizes(name)
        adding_ranks = ranks if is_added_by_all else ranks[:1]
        return sum(self._bias(rank, name) for rank in adding_ranks)

    def _look_up(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """Looks ids up in an embedding, which is whole on each rank or split along an axis."""
        tables = [self._read(rank, f"{name}.weight") for rank in self._ranks(0)]
        split = self.files.sharding.embedding
        if split is None:
            return tables[0][ids].float()
        if split == "hidden":
            return torch.cat([table[ids] for table in tables], -1).float()
        # Each rank has a run of the ids, and gives zeros for the others.
        rows = len(tables[0])
        shares = []
        for rank, table in enumerate(tables):
            is_on_rank = ids // rows == rank
            shares.append(table[ids % rows].float() * is_on_rank[..., None])
        return torch.stack(shares).sum(0)

    def _norm(
        self, rank: int, name: str, hidden: torch.Tensor, epsilon: float | None = None
    ) -> torch.Tensor:
        weight = self._read(rank, f"{name}.weight").float()
        if self.spec.norm == "layer":
            hidden = hidden - hidden.mean(-1, keepdim=True)
        normed = functional.rms_norm(hidden, weight.shape, weight, epsilon or self.spec.norm_eps)
        return normed + self._bias(rank, name)

    def _project(self, rank: int, name: str, inputs: torch.Tensor, width: int) -> torch.Tensor:
        """Applies a rank's share of a projection with `width` outputs, without its bias."""
        weight = self.files.matrices(rank, name, (width, inputs.shape[-1]))[0]
        return inputs @ weight.read().float().T

    def _project_with_bias(
        self, rank: int, name: str, inputs: torch.Tensor, width: int
    ) -> torch.Tensor:
        return self._project(rank, name, inputs, width) + self._bias(rank, name)

    def _attention(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        name = f"{layer}.attention"
        query_heads = spec.heads // self.layout.tp
        kv_heads = math.ceil(spec.kv_heads / self.layout.tp)
        head_counts = [query_heads, kv_heads, kv_heads]
        width = sum(head_counts) * spec.head_size
        qkv = self._project_with_bias(rank, f"{name}.qkv", normed, width)
        if spec.clip_qkv:
            qkv = qkv.clamp(-spec.clip_qkv, spec.clip_qkv)

        # [batch, heads, tokens, head size]
        heads = qkv.unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
        queries, keys, values = heads.split(head_counts, 1)
        if spec.qk_norm:
            queries = self._norm(rank, f"{name}.q_layernorm", queries, _QK_NORM_EPSILON)
            keys = self._norm(rank, f"{name}.k_layernorm", keys, _QK_NORM_EPSILON)
        if spec.rope_theta:
            queries = self._rotated(queries)
            keys = self._rotated(keys)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=spec.attention_scale, enable_gqa=True
        )
        return self._project(rank, f"{name}.dense", mixed.transpose(1, 2).flatten(2), spec.hidden)

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        """Applies RoPE, with the two halves of a head as the real and the imaginary parts."""
        positions = torch.arange(heads.shape[2])
        angles = positions[:, None] * self._rotary_speeds()
        real, imaginary = heads.chunk(2, -1)
        rotated = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def _rotary_speeds(self) -> torch.Tensor:
        """Returns the angle by which each pair of a head's dimensions turns with each token.

        Dynamic scaling is not applied: it changes nothing within the model's context length.
        """
        size = self.spec.head_size
        scaling = self.spec.rope_scaling or {}
        kind = rotary_type(self.files.config)
        speeds = float(self.spec.rope_theta or 0) ** (-torch.arange(0, size, 2) / size)
        if kind == "linear":
            speeds = speeds / scaling["factor"]
        elif kind == "llama3":
            # Slow dimensions are stretched, fast ones kept, and those between are blended.
            turns = scaling["original_max_position_embeddings"] * speeds / (2 * math.pi)
            low = scaling["low_freq_factor"]
            high = scaling["high_freq_factor"]
            kept = (turns - low) / (high - low)
            speeds = torch.lerp(speeds / scaling["factor"], speeds, kept.clamp(0, 1))
        return speeds

    def _mlp(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        name = f"{layer}.mlp"
        multiple = self.files.algorithm.multiple if self.files.quantizes(f"{name}.fc") else 1
        width = math.ceil(self.spec.ffn / self.layout.tp / multiple) * multiple  # with padding
        activation = _ACTIVATIONS[self.spec.activation]
        # TensorRT-LLM's fc is Hugging Face's gate_proj in a gated MLP, and its gate is up_proj.
        inner = activation(self._project_with_bias(rank, f"{name}.fc", normed, width))
        if self.spec.gated:
            inner = inner * self._project_with_bias(rank, f"{name}.gate", normed, width)
        return self._project(rank, f"{name}.proj", inner, self.spec.hidden)

    def _experts(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        router_logits = normed @ self._read(rank, f"{layer}.mlp.router.weight").T
        weights, chosen = router_logits.softmax(-1).topk(spec.top_k)
        if spec.router_norm:
            weights = weights / weights.sum(-1, keepdim=True)

        count = spec.experts // self.layout.moe_ep  # on this rank
        first_expert = rank % self.layout.moe_ep * count
        width = spec.ffn // self.layout.moe_tp
        inward = self.files.matrices(rank, f"{layer}.mlp.fc", (2 * width, spec.hidden), count)
        outward = self.files.matrices(rank, f"{layer}.mlp.proj", (spec.hidden, width), count)
        total = torch.zeros_like(normed)
        for local in range(count):
            # Every token goes through the expert, and counts for 0 if it did not choose it.
            token_weights = weights.where(chosen == first_expert + local, 0).sum(-1, keepdim=True)
            up, gate = (normed @ inward[local].read().float().T).chunk(2, -1)
            inner = up * _ACTIVATIONS[spec.activation](gate)
            total += token_weights * (inner @ outward[local].read().float().T)
        return total
