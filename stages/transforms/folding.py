"""The tensors that a rotation changes, in float32. docs/solver.md has the reasons.

With R the rotation, the residual stream x becomes R x. So a weight W that writes to it becomes R W,
and one that reads it becomes W diag(g) R'. Here g are the *gains* of the RMS norm before it, the
factors on its channels, which then become ones. A drafter's stream also gets a *stretch*, a factor
on each channel before the rotation. The model's own has a stretch of ones.
"""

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

Changes = dict[str, Entry]  # new tensors, by their names in the store
MOST_STRETCH = 4  # how much more, or less, a drafter's channel is stretched than the usual one


def value_pairs(table: Table) -> Iterator[tuple[WeightInfo, WeightInfo]]:
    """Yields the value projection and the output projection of each layer that can rotate them.

    Attention only mixes a head's values over tokens, so the output projection can turn them back.
    That fails where a gate scales each channel in between. Such a gate is a part of
    the query projection, which then has twice as many rows as the output projection has inputs.
    """
    sizes = table.sizes
    for layer in range(sizes.layers):
        parts = {info.part: info for info in table.by_layer[layer] if info.kind == "linear"}
        if "v" not in parts or "out" not in parts:
            continue
        head_size, spare_rows = divmod(parts["v"].shape[0], sizes.kv_heads)
        if spare_rows:
            continue
        width = parts["out"].shape[1]
        is_gated = "q" in parts and parts["q"].shape[0] == 2 * width
        if width % head_size == 0 and not is_gated:
            yield parts["v"], parts["out"]


def with_rotated_values(tensors: Mapping[str, Entry], table: Table) -> Changes:
    """Rotates each head's values, and has the output projection turn them back."""
    changes = {}
    for values, output in value_pairs(table):
        head_size = values.shape[0] // table.sizes.kv_heads
        axes = {output.weight: -1, values.weight: 0, values.bias: 0}  # along which the heads lie
        for name in axes.keys() & table.shapes.keys():
            rotate_heads = partial(_rotated_in_runs, head_size, axes[name])
            changes[name] = tensors[name].map(rotate_heads, dtype=torch.float32)
    return changes


def with_rotated_stream(
    tensors: Mapping[str, Entry], model: Model, layout: StreamLayout
) -> Changes:
    """Rotates the residual stream, in every tensor that reads it or writes to it.

    An RMS norm without gains commutes with a rotation, so its gains go into the layers that read
    it.
    """
    # Some norms multiply by one plus their weight. No declared family's do. For any other family,
    # transformers' module of the final norm is tried, and stands for all of the stream's norms.
    offset = 0.0
    if not model.declaration:
        norm_module = layout.final_norm.removesuffix(".weight")
        if adds_one(model.empty().get_submodule(norm_module)):
            offset = 1.0
    folding = _Folding(tensors, model.table, offset)
    changes = folding.of_stream(layout.stream, stretch=folding.ones)
    if layout.drafter:
        changes |= folding.of_drafter(layout.drafter, layout.final_norm)
    return changes


@dataclass(frozen=True)
class _Folding:
    """Folds a stream's rotation, and its norms' gains, into the tensors around it."""

    tensors: Mapping[str, Entry]
    table: Table
    offset: float  # that a norm adds to its weight to get its gains

    @property
    def ones(self) -> Entry:
        hidden = self.table.sizes.hidden
        return Entry([hidden], torch.float32, partial(torch.ones, hidden))

    def of_stream(self, stream: Stream, stretch: Entry) -> Changes:
        """Returns the changes that multiply a stream by `stretch` [hidden], and then rotate it."""
        changes = {}
        for name in stream.addends:  # such as the embedding, and the writers' biases
            changes[name] = self._along_rows(name, stretch)
        for name in stream.writers:
            changes[name] = _writing(self.tensors[name], stretch)
        for norm, readers in stream.readers.items():
            factors = self._gains(norm).map(torch.div, stretch)
            for name in readers:
                changes[name] = self._along_rows(name, factors)
            changes[norm] = self._norm_with(self.ones)
        return changes

    def of_drafter(self, drafter: Drafter, models_norm: str) -> Changes:
        """Returns the changes with which a drafter follows the model's rotated stream.

        They are exact but for a factor on each token, which is 1 if each of the two final norms has
        the same gain in all channels. A channel whose ratio `_bounded_ratios` clamps also reaches
        the head with another gain than before.

        The gains of the model's final norm have gone into the head, which the drafter shares. So
        the drafter's stream is stretched by the ratio of its own final gains to the model's. The
        model's last state now reaches the drafter without those gains, so the joiner takes them on.
        """
        models_gains = self._gains(models_norm)
        ratios = self._gains(drafter.final_norm).map(_bounded_ratios, models_gains)
        # With a root mean square of one, it leaves the length that the norms divide by about as is.
        stretch = ratios.map(_normalized)

        # The joiner reads an embedding and a state side by side, and writes the drafter's stream.
        embedding_gains = self._gains(drafter.embedding_norm)
        state_gains = self._gains(drafter.state_norm).map(torch.mul, models_gains.map(_normalized))
        joiner = self._along_rows(drafter.joiner, concat([embedding_gains, state_gains]))

        changes = self.of_stream(drafter.stream, stretch)
        changes[drafter.joiner] = _writing(joiner, stretch)
        changes[drafter.embedding_norm] = self._norm_with(self.ones)
        changes[drafter.state_norm] = self._norm_with(self.ones)
        # ratios / stretch is the same in every channel, so these gains commute with the rotation.
        changes[drafter.final_norm] = self._norm_with(ratios.map(torch.div, stretch))
        return changes

    def _gains(self, norm: str) -> Entry:
        return self.tensors[norm].map(
            lambda weight: weight.float() + self.offset, dtype=torch.float32
        )

    def _norm_with(self, gains: Entry) -> Entry:
        """Returns the weight of a norm that has these gains."""
        return gains.map(lambda values: values - self.offset)

    def _along_rows(self, name: str, factors: Entry) -> Entry:
        """Multiplies each row of a tensor by the factors, and rotates it.

        A joiner's row is twice the hidden size long, and each half is rotated by itself.
        """

        def compute(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
            return _rotated_in_runs(self.table.sizes.hidden, -1, rows.float() * factors)

        blocks = [self.tensors[name]]
        tables = (self.table.embedding, self.table.head)
        if any(info and info.weight == name for info in tables):
            blocks = in_row_blocks(self.tensors[name])  # a table is larger than a layer
        return concat([block.map(compute, factors, dtype=torch.float32) for block in blocks])


def _writing(weight: Entry, stretch: Entry) -> Entry:
    """Stretches and rotates the outputs of a weight [..., hidden, inputs]."""

    def compute(matrices: torch.Tensor, stretch: torch.Tensor) -> torch.Tensor:
        return _rotated_in_runs(len(stretch), -2, matrices * stretch[:, None])

    return weight.map(compute, stretch, dtype=torch.float32)


def _bounded_ratios(gains: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Divides the gains by the others, and keeps each ratio's size near the median one.

    One gain near zero must not decide the length of the whole stream.
    """
    ratios = (gains / others).nan_to_num()
    usual = ratios.abs().median()
    return ratios.abs().clamp(usual / MOST_STRETCH, usual * MOST_STRETCH).copysign(ratios)


def _normalized(values: torch.Tensor) -> torch.Tensor:
    """Scales the values to a root mean square of one."""
    return values / values.square().mean().sqrt()


def _rotated_in_runs(length: int, axis: int, values: torch.Tensor) -> torch.Tensor:
    """Rotates each run of `length` values along an axis by itself."""
    runs = values.transpose(axis, -1).unflatten(-1, (-1, length))
    return rotate_vectors(runs).flatten(-2).transpose(axis, -1)
