"""Runs rank files on the CPU as the engine would: each rank computes its share, and the shares are reduced.

It works from config.json and the files alone, and shares none of the writer's rules for splitting.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.nn import functional

from stages.formats.trtllm.config import rotary_type, spec_of
from stages.formats.trtllm.reader import RankFiles
from stages.passes.simulation import Unmodelled

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class Simulator:
    """In float32, with weights dequantized and activations left as they are."""

    def __init__(self, files: RankFiles) -> None:
        self.files, self.spec, self.layout = files, spec_of(files.config), files.sharding.layout
        is_modelled = rotary_type(files.config) in (None, "linear", "dynamic", "llama3")
        if self.spec.activation not in _ACTIVATIONS or not is_modelled:
            raise Unmodelled("The CPU reader does not model this activation or rotary scaling.")
        each, spare = divmod(self.spec.layers, self.layout.pp)
        self.positions = [
            (stage, local)
            for stage in range(self.layout.pp)
            for local in range(each + (stage < spare))
        ]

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
        stage, local = self.positions[index]
        ranks, name = self._ranks(stage), f"transformer.layers.{local}"
        halves = [("input_layernorm", self._attention, "attention.dense")]
        halves.append(
            ("post_layernorm", self._experts if self.spec.experts else self._mlp, "mlp.proj")
        )
        for norm, block, last in halves:
            shares = [
                block(rank, name, self._norm(rank, f"{name}.{norm}", hidden)) for rank in ranks
            ]
            total = torch.stack(shares).sum(0)
            early = self.files.algorithm.adds_bias_on_every_rank and self.files.quantizes(
                f"{name}.{last}"
            )
            total = total + sum(
                self._bias(rank, f"{name}.{last}") for rank in (ranks if early else ranks[:1])
            )
            hidden = hidden + total * self.spec.residual_multiplier
        return hidden

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        shares = []
        for rank in self._ranks(self.layout.pp - 1):
            normed = self._norm(rank, "transformer.ln_f", hidden)
            table = self.files.tensors[rank].entries["lm_head.weight"]
            shares += [normed @ rows.float().T for rows in table.read().split(4096)]
        return torch.cat(shares, -1)[..., : self.spec.vocab] / self.spec.logits_divisor

    def _ranks(self, stage: int) -> range:
        return range(stage * self.layout.tp, (stage + 1) * self.layout.tp)

    def _read(self, rank: int, name: str) -> torch.Tensor:
        return self.files.tensors[rank].entries[name].read()

    def _bias(self, rank: int, name: str) -> torch.Tensor:
        return (
            self._read(rank, f"{name}.bias").float()
            if f"{name}.bias" in self.files.tensors[rank]
            else torch.zeros(())
        )

    def _look_up(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        tables = [self._read(rank, f"{name}.weight") for rank in self._ranks(0)]
        if self.files.sharding.embedding != "vocab":
            return torch.cat(
                [table[ids] for table in (tables if self.files.sharding.embedding else tables[:1])],
                -1,
            ).float()
        rows = len(tables[0])
        return torch.stack(
            [
                t[ids % rows].float() * (ids // rows == rank)[..., None]
                for rank, t in enumerate(tables)
            ]
        ).sum(0)

    def _norm(
        self, rank: int, name: str, hidden: torch.Tensor, epsilon: float | None = None
    ) -> torch.Tensor:
        weight = self._read(rank, f"{name}.weight").float()
        if self.spec.norm == "layer":
            hidden = hidden - hidden.mean(-1, keepdim=True)
        return functional.rms_norm(
            hidden, weight.shape, weight, epsilon or self.spec.norm_eps
        ) + self._bias(rank, name)

    def _project(self, rank: int, name: str, inputs: torch.Tensor, width: int) -> torch.Tensor:
        return (
            inputs @ self.files.matrices(rank, name, (width, inputs.shape[-1]))[0].read().float().T
        )

    def _attention(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        spec, name = self.spec, f"{layer}.attention"
        counts = [spec.heads // self.layout.tp, *[math.ceil(spec.kv_heads / self.layout.tp)] * 2]
        qkv = self._project(rank, f"{name}.qkv", normed, sum(counts) * spec.head_size) + self._bias(
            rank, f"{name}.qkv"
        )
        if spec.clip_qkv:
            qkv = qkv.clamp(-spec.clip_qkv, spec.clip_qkv)
        q, k, v = qkv.unflatten(-1, (-1, spec.head_size)).transpose(1, 2).split(counts, 1)
        if spec.qk_norm:
            q, k = (
                self._norm(rank, f"{name}.q_layernorm", q, 1e-5),
                self._norm(rank, f"{name}.k_layernorm", k, 1e-5),
            )
        if spec.rope_theta:
            q, k = self._rotated(q), self._rotated(k)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=spec.attention_scale, enable_gqa=True
        )
        return self._project(rank, f"{name}.dense", mixed.transpose(1, 2).flatten(2), spec.hidden)

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        size, scaling, kind = (
            self.spec.head_size,
            self.spec.rope_scaling or {},
            rotary_type(self.files.config),
        )
        speeds = float(self.spec.rope_theta or 0) ** (-torch.arange(0, size, 2) / size)
        if kind == "linear":
            speeds = speeds / scaling["factor"]
        elif (
            kind == "llama3"
        ):  # slow dimensions are stretched, fast ones kept, and those between are blended
            turns = scaling["original_max_position_embeddings"] * speeds / (2 * math.pi)
            kept = (turns - scaling["low_freq_factor"]) / (
                scaling["high_freq_factor"] - scaling["low_freq_factor"]
            )
            speeds = torch.lerp(speeds / scaling["factor"], speeds, kept.clamp(0, 1))
        angles = torch.arange(heads.shape[2])[:, None] * speeds
        rotated = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def _mlp(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        def inward(name: str) -> torch.Tensor:
            return self._project(rank, f"{layer}.mlp.{name}", normed, width) + self._bias(
                rank, f"{layer}.mlp.{name}"
            )

        multiple = self.files.algorithm.multiple if self.files.quantizes(f"{layer}.mlp.fc") else 1
        width = math.ceil(self.spec.ffn / self.layout.tp / multiple) * multiple
        inner = _ACTIVATIONS[self.spec.activation](inward("fc"))
        return self._project(
            rank,
            f"{layer}.mlp.proj",
            inner * inward("gate") if self.spec.gated else inner,
            self.spec.hidden,
        )

    def _experts(self, rank: int, layer: str, normed: torch.Tensor) -> torch.Tensor:
        spec, layout = self.spec, self.layout
        weights, chosen = (
            (normed @ self._read(rank, f"{layer}.mlp.router.weight").T).softmax(-1).topk(spec.top_k)
        )
        if spec.router_norm:
            weights = weights / weights.sum(-1, keepdim=True)
        count, width = spec.experts // layout.moe_ep, spec.ffn // layout.moe_tp
        inward = self.files.matrices(rank, f"{layer}.mlp.fc", (2 * width, spec.hidden), count)
        outward = self.files.matrices(rank, f"{layer}.mlp.proj", (spec.hidden, width), count)
        total = torch.zeros_like(normed)
        for local in range(count):
            share = weights.where(chosen == rank % layout.moe_ep * count + local, 0).sum(
                -1, keepdim=True
            )
            linear, activated = (normed @ inward[local].read().float().T).chunk(2, -1)
            total += share * (
                (linear * _ACTIVATIONS[spec.activation](activated))
                @ outward[local].read().float().T
            )
        return total
