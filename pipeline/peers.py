"""The processes of one run under torchrun or accelerate launch.

In a process that runs alone, every call here returns what it was given.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from pipeline.devices import is_present
from pipeline.errors import UserError, cause
from pipeline.lazy import torch

T = TypeVar("T")
PATIENCE = timedelta(hours=12)  # one process may hash or write for hours while the others wait


@dataclass
class Peers:
    """This process's place among those of the run, and the ways to talk to the others."""

    index: int = 0
    count: int = 1
    _group: Any = None  # of the present job

    @staticmethod
    def from_environment() -> Peers:
        if "MASTER_ADDR" not in os.environ or "LOCAL_RANK" not in os.environ:
            return Peers()
        index = int(os.environ.get("RANK", 0))
        count = int(os.environ.get("WORLD_SIZE", 1))
        return Peers(index, count)

    @property
    def leads(self) -> bool:
        return self.index == 0

    def device(self, kind: str) -> torch.device:
        """Returns this process's device of that kind, or refuses if the machine has none."""
        if not is_present(kind):
            remedy = "install torch with CUDA" if kind == "cuda" else "a Mac with Apple silicon"
            raise UserError(
                f"device={kind}, but torch sees no GPU here. Use device=cpu, or {remedy}."
            )
        if kind == "cuda":
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            return torch.device("cuda", local_rank % torch.cuda.device_count())
        if kind == "mps":
            return torch.device("mps", 0)
        return torch.device("cpu")

    def by_all(self, action: Callable[[], T]) -> T:
        """Run something in every process, outside a job. If it fails in one, it does in all."""
        if self.count == 1:
            return action()
        if not torch.distributed.is_initialized():
            with _talking():
                torch.distributed.init_process_group("gloo", timeout=PATIENCE)
        try:
            result = action()
        except Exception as error:
            self.gather(cause(error))
            raise
        for failure in self.gather(None):  # a process that failed has sent its cause
            if failure:
                raise UserError(f"Another process of this run failed: {failure}.")
        return result

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Gives a job connections of its own.

        A process that fails closes them, which ends the others' waiting.
        """
        if self.count == 1:
            yield
            return
        # NCCL needs a GPU for each process; processes that share one talk through gloo.
        has_own_gpu = False
        if device.type == "cuda":
            local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            has_own_gpu = local_processes <= torch.cuda.device_count()
        if has_own_gpu:
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
        with _talking():
            self._group = torch.distributed.new_group(timeout=PATIENCE, backend=backend)
        try:
            yield
        except BaseException as error:
            # The errors' frames would keep the connections open.
            traceback.clear_frames(error.__traceback__)
            if error.__cause__:
                traceback.clear_frames(error.__cause__.__traceback__)
            if has_own_gpu:  # or else NCCL would wait for the others before it closes
                self._group.abort()
            raise
        finally:
            torch.distributed.destroy_process_group(self._group)
            self._group = None

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Returns the items that fall to this process."""
        return items[self.index :: self.count]

    def reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor over all processes, in place."""
        if self.count == 1:
            return tensor
        if tensor.device.type == "mps":  # which gloo cannot read
            return tensor.copy_(self.reduce(tensor.cpu()))
        with _talking():
            if tensor.is_cuda:
                # NCCL would not notice that a process has failed, so all first meet through gloo.
                torch.distributed.all_reduce(torch.zeros(1), group=self._group)
            torch.distributed.all_reduce(tensor, group=self._group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Returns the value that each process gives, the leader's first."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _talking():
            torch.distributed.all_gather_object(values, value, self._group)
        return values

    def by_leader(self, action: Callable[[], T]) -> T:
        """Run something in the first process only. All get its result, or its refusal."""
        if self.count == 1:
            return action()
        outcome: Any = None
        if self.leads:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


@contextmanager
def _talking() -> Iterator[None]:
    """Turns torch's error for a broken connection into one that says so."""
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            f"Lost another process of this run ({cause(error)}). See its log, then run again."
        ) from error
