"""llama.cpp's importance matrix: for each tensor, the mean square of each of its inputs.

`export.imatrix` writes one, and `quant.imatrix` reads one. The file has the sum over tokens of
x_j^2 for each input column j. Read back, the *cost* of a column is its sum over the mean of all
columns' sums, and rounding weighs the column's squared errors by that. K is the number of input
columns.

A tensor's `pick` takes the store's rows (axis 0) or columns (axis 1) in the order that a GGUF file
has them. Sums are measured in the store's order of columns, but written, read and used in the
file's. A tensor `keeps_blocks` if its weights can be quantized as the store has them, so that the
weights that share a scale stay together in the file. A transposed one does not.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pipeline.entry import Entry
from pipeline.errors import UserError, listed, reading
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.tensorfile import InFile, refuse_pointer
from pipeline.work import Work
from stages.formats.gguf.container import is_gguf, open_gguf
from stages.formats.gguf.layout import layout_of, matrices_of
from stages.models.model import SOURCE, is_tied, model_of
from stages.models.provenance import provenance_of
from stages.models.table import WeightInfo
from stages.passes.input_squares import MeasuredInputs
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import TargetTensor

# The suffixes of the two tensors that the file has for each of the model's.
_SUMS = ".in_sum2"
_COUNTS = ".counts"
_LEAST_SHARE = 1e-6  # of the mean, for an input that the text left at zero
_LONGEST_NAME = 256


def is_measured(tensor: TargetTensor, layers: int) -> bool:
    """Whether running text through the model gives statistics of this tensor's inputs.

    It does not for an embedding, for the layers past `layers`, which draft further tokens, or for a
    tensor that the file has transposed.
    """
    is_reached = tensor.first.is_solvable and (tensor.layer or 0) < layers
    return is_reached and tensor.keeps_blocks


def refuse_transformed(store: Store, key: str) -> None:
    """Refuses a store that this job has rotated or smoothed.

    That changes the layers' inputs, and an importance matrix is of the source's.
    """
    of_store = provenance_of(store)
    of_source = provenance_of(SOURCE.require(store))
    if (of_store.rotation, of_store.smoothed) != (of_source.rotation, of_source.smoothed):
        raise UserError(
            f"{key} is for the model as it is stored, "
            f"and a stage before quantize leaves it {of_store.transform}. "
            "Leave out that stage, or the key."
        )


def imatrix_metadata(samples: int, length: int) -> Metadata:
    """The file's keys, with the number and the length of the samples that were asked for.

    Each tensor's counts are of the tokens that it saw. llama-quantize copies the names of the
    datasets into the files that it makes, so they name no file.
    """
    return {
        "general.type": "imatrix",
        "imatrix.datasets": ["quantkiln's calibration samples"],
        "imatrix.chunk_count": samples,
        "imatrix.chunk_size": length,
    }


def imatrix_tensors(
    tensors: Sequence[TargetTensor], measured: Work[MeasuredInputs]
) -> dict[str, Entry]:
    """The file's tensors: the sums of each tensor's squared inputs, and their counts of tokens.

    A tensor that stacks matrices, such as experts, has a row of sums and a count for each.
    """
    entries = {}
    for tensor in tensors:
        matrices, width = _sums_shape(tensor)
        compute = partial(_sums_and_counts, tensor)
        both = Entry((matrices, width + 1), torch.float32, compute, measured)
        entries[tensor.name + _SUMS] = both.narrow(1, 0, width)
        entries[tensor.name + _COUNTS] = both.narrow(1, width, 1)
    return entries


def _sums_shape(tensor: TargetTensor) -> tuple[int, int]:
    """How many matrices a tensor stacks, and how many inputs each has."""
    return math.prod(tensor.shape[:-2]), tensor.shape[-1]


def _sums_and_counts(tensor: TargetTensor, measured: MeasuredInputs) -> torch.Tensor:
    """A row for each matrix, with its count of tokens after its sums: [matrices, K + 1]."""
    rows = []
    for group in tensor.groups:
        sums, tokens = measured.of(group[0])
        if tensor.pick and tensor.pick.axis:  # not axis 0, so it reorders the columns
            sums = sums[list(tensor.pick.order)]
        rows.append(torch.cat([sums, torch.tensor([tokens])]))
    matrices, _ = _sums_shape(tensor)
    # A weight that is stored as a matrix for each head has the same row for all of them.
    return torch.stack(rows).repeat_interleave(matrices // len(rows), 0)


def imatrix_costs(path: Path, store: Store, warn: Callable[[str], None]) -> dict[WeightInfo, Entry]:
    """What a squared error costs in each column: [K] for each group of weights in the file.

    A group is the weights that are joined by rows into one matrix, and so share their inputs. Its
    first weight is the key. The costs stay in the file's order of columns, as the scheme puts a
    weight into that order before it rounds it (see `column_orders`).
    """
    refuse_transformed(store, "quant.imatrix")
    model = model_of(store)
    table = model.table
    tied = is_tied(store)
    # The file is checked against the whole layout, since it may also have sums for tensors that
    # stay float, such as routers. With export.like the family may have no layout, and the
    # converter's matrices stand in.
    tensors = matrices_of(store) if model.is_laid_out_by_file else layout_of(model, tied)
    by_tensor = _read(path, tensors)

    # A gap matters only in a tensor that can be quantized. llama-imatrix leaves the head out unless
    # it is asked, so only a gap within the layers is worth a word.
    lacking = []
    for tensor in matrices_of(store):
        is_expected = tensor.layer is not None and is_measured(tensor, table.sizes.layers)
        if is_expected and tensor not in by_tensor:
            lacking.append(tensor.name)
    if lacking:
        warn(
            f"quant.imatrix lacks {listed(lacking, 'and', limit=3)}, "
            "whose inputs therefore count alike."
        )

    costs = {}
    for tensor, by_matrix in by_tensor.items():
        if not tensor.keeps_blocks:  # it is rounded in the file's layout, without costs
            continue
        for number, group in enumerate(tensor.groups):
            of_group = partial(_mean_of_group, number, len(tensor.groups))
            costs[group[0]] = by_matrix.map(of_group, shape=tensor.shape[-1:])
    # A tied embedding is rounded under the head's key. It has costs only if the file has sums for
    # token_embd.weight, which neither llama-imatrix nor export.imatrix writes.
    if tied and table.head and table.embedding in costs:
        costs[table.head] = costs[table.embedding]
    return costs


def _mean_of_group(number: int, groups: int, costs: torch.Tensor) -> torch.Tensor:
    """Averages one group's rows of costs. A weight stored as a matrix for each head has several."""
    return costs.unflatten(0, (groups, -1))[number].mean(0)


def _read(path: Path, tensors: Sequence[TargetTensor]) -> dict[TargetTensor, Entry]:
    """The costs of those tensors that the file has.

    Each is [matrices, K], in the file's order of columns, with a mean of one.
    """
    stored = _open_gguf_sums(path) if is_gguf(path) else _open_dat(path)
    if not stored:
        raise UserError(
            f"quant.imatrix={path} is no importance matrix. Name a file that llama-imatrix wrote."
        )
    _refuse_another_model(path, stored, tensors)
    costs = {}
    for tensor in tensors:
        if tensor.name in stored:
            sums = stored[tensor.name].reshape(*_sums_shape(tensor))
            costs[tensor] = sums.map(partial(_as_costs, path, tensor.name), dtype=torch.float32)
    return costs


def _refuse_another_model(
    path: Path, stored: Mapping[str, Entry], tensors: Sequence[TargetTensor]
) -> None:
    remedy = "Name the importance matrix of this model."
    known = [tensor for tensor in tensors if tensor.name in stored]
    if not known:
        raise UserError(f"quant.imatrix={path} has none of this model's tensors. {remedy}")
    for tensor in known:
        count = math.prod(stored[tensor.name].shape)
        wanted = math.prod(_sums_shape(tensor))
        if count != wanted:
            raise UserError(
                f"quant.imatrix={path} has {count} values for {tensor.name}, not {wanted}. {remedy}"
            )
    layers = {f"blk.{tensor.layer}" for tensor in tensors}
    for name in stored:
        layer = ".".join(name.split(".")[:2])
        if name.startswith("blk.") and layer not in layers:
            raise UserError(
                f"quant.imatrix={path} has {name}, of a layer that this model lacks. {remedy}"
            )


def _as_costs(path: Path, name: str, sums: torch.Tensor) -> torch.Tensor:
    """Scales each row of sums to a mean of one.

    An expert that no token reached has only zeros. Its inputs then count alike.
    """
    if not (sums.isfinite() & (sums >= 0)).all():
        raise UserError(
            f"{path} has negative or infinite values for {name}. It is damaged: get another copy."
        )
    means = sums.double().mean(1, keepdim=True)
    return torch.where(means > 0, sums / means, 1).float().clamp(min=_LEAST_SHARE)


def _open_gguf_sums(path: Path) -> dict[str, Entry]:
    """The sums in a GGUF file, by the name of the model's tensor."""
    entries, _ = open_gguf(path)
    return {name.removesuffix(_SUMS): entry for name, entry in entries.items() if _SUMS in name}


def _open_dat(path: Path) -> dict[str, Entry]:
    """The sums in a file of the older format.

    It has a count, and for each tensor its name, the number of its calls, and its values.
    """
    remedy = "It is damaged, or no importance matrix of llama.cpp's."
    with reading(path, remedy), path.open("rb") as file:
        refuse_pointer(path)
        entries: dict[str, Entry] = {}
        for _ in range(_count(file)):
            name_length = _count(file)
            if not 0 < name_length <= _LONGEST_NAME:
                raise ValueError("it holds no name where one belongs")
            name = file.read(name_length).decode()
            _count(file)  # the calls, which are of no use here
            values = _count(file)
            entries[name] = InFile((values,), torch.float32, path, file.tell())
            end = file.seek(entries[name].nbytes, os.SEEK_CUR)
            if end > path.stat().st_size:
                raise ValueError(f"it is cut off before the end of {name}")
        return entries


def _count(file: BinaryIO) -> int:
    (count,) = struct.unpack("<I", file.read(4))
    return int(count)
