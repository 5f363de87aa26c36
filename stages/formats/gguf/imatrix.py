"""llama.cpp's importance matrix: for each tensor, the mean square of each of its inputs."""

from __future__ import annotations

import math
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

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LEAST_SHARE = 1e-6  # of the mean, for an input that the text left at zero
_LONGEST_NAME = 256


def is_measured(tensor: TargetTensor, layers: int) -> bool:
    """Whether text reaches it as the input of a product."""
    first = tensor.first
    is_reached = first.is_solvable and (tensor.layer or 0) < layers
    return is_reached and tensor.keeps_blocks


def refuse_transformed(store: Store, key: str) -> None:
    """A rotation or a smoothing changes the layers' inputs, and an importance matrix is of the source's."""
    done, of_source = provenance_of(store), provenance_of(SOURCE.require(store))
    if (done.rotation, done.smoothed) != (of_source.rotation, of_source.smoothed):
        raise UserError(
            f"{key} is for the model as it is stored, and a stage before quantize leaves it {done.transform}. "
            "Leave out that stage, or the key."
        )


def imatrix_metadata(samples: int, length: int) -> Metadata:
    """Those are the samples that were asked for. Each tensor's counts are of the tokens that it saw.

    llama-quantize copies the names of the datasets into the files that it makes, so they name no file.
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
    """A tensor that stacks matrices, such as experts, has a row of sums and a count of tokens for each."""
    entries = {}
    for tensor in tensors:
        matrices, width = math.prod(tensor.shape[:-2]), tensor.shape[-1]
        both = Entry(
            (matrices, width + 1), torch.float32, partial(_sums_and_counts, tensor), measured
        )
        entries[tensor.name + _SUMS] = both.narrow(1, 0, width)
        entries[tensor.name + _COUNTS] = both.narrow(1, width, 1)
    return entries


def _sums_and_counts(tensor: TargetTensor, measured: MeasuredInputs) -> torch.Tensor:
    rows = []
    for group in tensor.groups:
        sums, tokens = measured.of(group[0])
        if tensor.pick and tensor.pick.axis:
            sums = sums[list(tensor.pick.order)]
        rows.append(torch.cat([sums, torch.tensor([tokens])]))
    return torch.stack(rows).repeat_interleave(math.prod(tensor.shape[:-2]) // len(rows), 0)


def imatrix_costs(path: Path, store: Store, warn: Callable[[str], None]) -> dict[WeightInfo, Entry]:
    """What a squared error costs in each column, for the first weight of each group that the file has."""
    refuse_transformed(store, "quant.imatrix")
    model, tied = model_of(store), is_tied(store)
    table, by_tensor = (
        model.table,
        _read(path, matrices_of(store) if model.is_laid_out_by_file else layout_of(model, tied)),
    )
    # llama-imatrix leaves the head out unless it is asked, so only a gap within the layers is worth a word.
    in_layers = (tensor for tensor in matrices_of(store) if tensor.layer is not None)
    if lacking := [
        each.name
        for each in in_layers
        if is_measured(each, table.sizes.layers) and each not in by_tensor
    ]:
        warn(
            f"quant.imatrix lacks {listed(lacking, 'and', limit=3)}, whose inputs therefore count alike."
        )
    costs = {}
    for tensor, by_matrix in by_tensor.items():
        for number, group in enumerate(tensor.groups if tensor.keeps_blocks else ()):
            of_group = partial(_mean_of_group, number, len(tensor.groups))
            costs[group[0]] = by_matrix.map(of_group, shape=tensor.shape[-1:])
    if tied and table.head and table.embedding in costs:
        costs[table.head] = costs[table.embedding]
    return costs


def _mean_of_group(number: int, groups: int, costs: torch.Tensor) -> torch.Tensor:
    """A weight that is stored as a matrix for each head has a row of costs for each."""
    return costs.unflatten(0, (groups, -1))[number].mean(0)


def _read(path: Path, tensors: Sequence[TargetTensor]) -> dict[TargetTensor, Entry]:
    """For those of the tensors that the file has: [matrices, K], in the file's order of columns, with a mean of one."""
    if is_gguf(path):
        stored = {
            name.removesuffix(_SUMS): entry
            for name, entry in open_gguf(path)[0].items()
            if _SUMS in name
        }
    else:
        stored = _open_dat(path)
    if not stored:
        raise UserError(
            f"quant.imatrix={path} is no importance matrix. Name a file that llama-imatrix wrote."
        )
    _refuse_another_model(path, stored, tensors)
    found = {}
    for tensor in tensors:
        if tensor.name in stored:
            sums = stored[tensor.name].reshape(math.prod(tensor.shape[:-2]), tensor.shape[-1])
            found[tensor] = sums.map(partial(_as_costs, path, tensor.name), dtype=torch.float32)
    return found


def _refuse_another_model(
    path: Path, stored: Mapping[str, Entry], tensors: Sequence[TargetTensor]
) -> None:
    remedy = "Name the importance matrix of this model."
    known = [tensor for tensor in tensors if tensor.name in stored]
    if not known:
        raise UserError(f"quant.imatrix={path} has none of this model's tensors. {remedy}")
    for tensor in known:
        count, wanted = (
            math.prod(stored[tensor.name].shape),
            math.prod(tensor.shape[:-2]) * tensor.shape[-1],
        )
        if count != wanted:
            raise UserError(
                f"quant.imatrix={path} has {count} values for {tensor.name}, not {wanted}. {remedy}"
            )
    layers = {f"blk.{tensor.layer}" for tensor in tensors}
    for name in stored:
        if name.startswith("blk.") and ".".join(name.split(".")[:2]) not in layers:
            raise UserError(
                f"quant.imatrix={path} has {name}, of a layer that this model lacks. {remedy}"
            )


def _as_costs(path: Path, name: str, sums: torch.Tensor) -> torch.Tensor:
    """An expert that no token reached has only zeros. Its inputs then count alike."""
    if not (sums.isfinite() & (sums >= 0)).all():
        raise UserError(
            f"{path} has negative or infinite values for {name}. It is damaged: get another copy."
        )
    means = sums.double().mean(1, keepdim=True)
    return torch.where(means > 0, sums / means, 1).float().clamp(min=_LEAST_SHARE)


def _open_dat(path: Path) -> dict[str, Entry]:
    """The older format: a count, and for each tensor its name, the number of its calls, and its values."""
    with (
        reading(path, "It is damaged, or no importance matrix of llama.cpp's."),
        path.open("rb") as file,
    ):
        refuse_pointer(path)
        entries: dict[str, Entry] = {}
        for _ in range(_count(file)):
            length = _count(file)
            if not 0 < length <= _LONGEST_NAME:
                raise ValueError("it holds no name where one belongs")
            name = file.read(length).decode()
            _count(file)
            entries[name] = InFile((_count(file),), torch.float32, path, file.tell())
            if file.seek(entries[name].nbytes, 1) > path.stat().st_size:
                raise ValueError(f"it is cut off before the end of {name}")
        return entries


def _count(file: BinaryIO) -> int:
    (count,) = struct.unpack("<I", file.read(4))
    return int(count)
