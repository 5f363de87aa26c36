"""What torch's devices have: the CPU, CUDA, and MPS, which is the GPU of a Mac."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pipeline.errors import UserError, cause, is_out_of_memory
from pipeline.lazy import torch

_MPS_QUEUE = threading.Lock()


class FailedTrial(UserError):
    """A GPU does not compute what the CPU does. With `device=auto`, the run goes on without it."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding} Use device=cpu, or try another version of torch or of the driver."
        )
        self.finding = finding


@contextmanager
def on_trial(device: torch.device) -> Iterator[None]:
    """Turns an error in the first things that a run asks of its GPU into a `FailedTrial`.

    torch raises RuntimeError or TypeError for a missing kernel or dtype.
    """
    try:
        with in_turn(device):
            yield
    except (RuntimeError, TypeError) as error:
        if device.type == "cpu" or is_out_of_memory(error):
            raise
        raise FailedTrial(f"A trial on {device} failed: {cause(error)}.") from error


def is_present(kind: str) -> bool:
    """Whether this machine has a device of that kind."""
    if kind == "cpu":
        return True
    if kind == "cuda":
        return torch.cuda.is_available()
    return torch.backends.mps.is_available()


def has_own_memory(kind: str) -> bool:
    """Whether the device has memory apart from the machine's RAM. A Mac's GPU has none."""
    return kind == "cuda"


def has_float8(device: torch.device) -> bool:
    return device.type != "mps"


def home_of(dtype: torch.dtype, device: torch.device) -> torch.device:
    """Returns the device, or the CPU if the device cannot hold that dtype."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    if is_float8 and not has_float8(device):
        return torch.device("cpu")
    return device


def in_turn(device: torch.device) -> AbstractContextManager[object]:
    """Returns the lock that threads hold while they work on the device.

    Only MPS needs one: it has one queue of commands, which takes one at a time.
    """
    return _MPS_QUEUE if device.type == "mps" else nullcontext()


def widest_float(device: torch.device) -> torch.dtype:
    """Returns the dtype for long sums. MPS has no float64, so no GPU is given it."""
    return torch.float64 if device.type == "cpu" else torch.float32
