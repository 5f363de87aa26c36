"""The tensors that a rotation changes, in float32. docs/solver.md has the reasons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from pipeline.entry import Entry, concat
from pipeline.lazy import torch
from stages.models.anatomy import adds_one
from stages.models.model import Model
from stages.models.table import Table, WeightInfo
from stages.numerics.rotation import rotate_vectors
from stages.sources.weights import in_row_blocks
from stages.transforms.stream_layout import Drafter, Stream, StreamLayout

Changes = dict[str, Entry]
MOST_STRETCH = 4  # of a drafter's channel, against the usual one


def value_pairs(table: Table) -> Iterator[tuple[WeightInfo, WeightInfo]]:
    """Attention only mixes a head's values over tokens, so the output projection can turn them back.

    That fails where a gate scales each channel in between. Such a gate lies in the rows of q that are to spare.
    """
    for layer in range(table.sizes.layers):
        parts = {info.part: info for info in table.by_layer[layer] if info.kind == "linear"}
        if not (parts.keys() >= {"v", "out"}) or parts["v"].shape[0] % table.sizes.kv_heads:
            continue
        size, width = parts["v"].shape[0] // table.sizes.kv_heads, parts["out"].shape[1]
        is_gated = "q" in parts and parts["q"].shape[0] == 2 * width
        if width % size == 0 and not is_gated:
            yield parts["v"], parts["out"]


def with_rotated_values(tensors: Mapping[str, Entry], table: Table) -> Changes:
    changes = {}
    for values, output in value_pairs(table):
        size = values.shape[0] // table.sizes.kv_heads
        axes = {output.weight: -1, values.weight: 0, values.bias: 0}
        for name in axes.keys() & table.shapes.keys():
            changes[name] = tensors[name].map(
                partial(_rotated_in_runs, size, axes[name]), dtype=torch.float32
            )
    return changes


def with_rotated_stream(
    tensors: Mapping[str, Entry], model: Model, layout: StreamLayout
) -> Changes:
    """An RMS norm without gains commutes with a rotation, so its gains go into the layers that read it."""
    # The declared families' norms are plain ones. Telling that of another takes transformers' module.
    has_one = not model.declaration and adds_one(
        model.empty().get_submodule(layout.final_norm.removesuffix(".weight"))
    )
    folding = _Folding(tensors, model.table, offset=1.0 if has_one else 0.0)
    changes = folding.of_stream(layout.stream, stretch=folding.ones)
    if layout.drafter:
        changes |= folding.of_drafter(layout.drafter, layout.final_norm)
    return changes


@dataclass(frozen=True)
class _Folding:
    tensors: Mapping[str, Entry]
    table: Table
    offset: float  # that a norm adds to its weight to get its gains

    @property
    def ones(self) -> Entry:
        hidden = self.table.sizes.hidden
        return Entry([hidden], torch.float32, partial(torch.ones, hidden))

    def of_stream(self, stream: Stream, stretch: Entry) -> Changes:
        """The stream's channels are multiplied by `stretch` [hidden], and then rotated."""
        changes = {name: self._along_rows(name, stretch) for name in stream.addends}
        changes |= {name: _writing(self.tensors[name], stretch) for name in stream.writers}
        for norm, readers in stream.readers.items():
            factors = self._gains(norm).map(torch.div, stretch)
            changes |= {name: self._along_rows(name, factors) for name in readers}
            changes[norm] = self._norm_with(self.ones)
        return changes

    def of_drafter(self, drafter: Drafter, models_norm: str) -> Changes:
        """Exact but for a factor on each token, which is one where the two final norms' gains are even.

        The head that it shares now holds the gains of the model's final norm. So the drafter's stream is stretched
        by its own gains over those, and the state that it is given lacks them.
        """
        models_gains = self._gains(models_norm)
        ratios = self._gains(drafter.final_norm).map(_bounded_ratios, models_gains)
        stretch = ratios.map(_normalized)
        state_gains = self._gains(drafter.state_norm).map(torch.mul, models_gains.map(_normalized))
        joiner = self._along_rows(
            drafter.joiner, concat([self._gains(drafter.embedding_norm), state_gains])
        )
        return self.of_stream(drafter.stream, stretch) | {
            drafter.joiner: _writing(joiner, stretch),
            drafter.embedding_norm: self._norm_with(self.ones),
            drafter.state_norm: self._norm_with(self.ones),
            drafter.final_norm: self._norm_with(ratios.map(torch.div, stretch)),
        }

    def _gains(self, norm: str) -> Entry:
        return self.tensors[norm].map(
            lambda weight: weight.float() + self.offset, dtype=torch.float32
        )

    def _norm_with(self, gains: Entry) -> Entry:
        return gains.map(lambda values: values - self.offset)

    def _along_rows(self, name: str, factors: Entry) -> Entry:
        """Each row is multiplied by the factors, and rotated. A table is larger than a layer, so it goes in blocks."""

        def compute(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
            return _rotated_in_runs(self.table.sizes.hidden, -1, rows.float() * factors)

        is_table = any(
            info and info.weight == name for info in (self.table.embedding, self.table.head)
        )
        blocks = in_row_blocks(self.tensors[name]) if is_table else [self.tensors[name]]
        return concat([block.map(compute, factors, dtype=torch.float32) for block in blocks])


def _writing(weight: Entry, stretch: Entry) -> Entry:
    def compute(matrices: torch.Tensor, stretch: torch.Tensor) -> torch.Tensor:
        return rotate_vectors(matrices.mT * stretch).mT

    return weight.map(compute, stretch, dtype=torch.float32)


def _bounded_ratios(gains: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """One gain near zero must not decide the length of the whole stream."""
    ratios = (gains / others).nan_to_num()
    usual = ratios.abs().median()
    return ratios.abs().clamp(usual / MOST_STRETCH, usual * MOST_STRETCH).copysign(ratios)


def _normalized(values: torch.Tensor) -> torch.Tensor:
    return values / values.square().mean().sqrt()


def _rotated_in_runs(length: int, axis: int, values: torch.Tensor) -> torch.Tensor:
    runs = values.transpose(axis, -1).unflatten(-1, (-1, length))
    return rotate_vectors(runs).flatten(-2).transpose(axis, -1)
