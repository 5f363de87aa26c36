"""What a planned job will take on this machine: time, memory and disk.

A *piece* here is a named part of a work's estimate; see `Work.pieces`. The plans of a sweep give
the same name to what they share through the cache, so that it can be counted once.
"""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline.cache import contents
from pipeline.devices import has_own_memory
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.manifest import NAME
from pipeline.plan import Plan
from pipeline.pull import TASK_BYTES
from pipeline.work import Estimate, Work

INTERPRETER_BYTES = 270_000_000  # Python with torch imported
CUDA_BYTES = 1_000_000_000  # of the host's memory, for CUDA's libraries
# Disk to spare, for the cache's headers, the manifest and half-filled blocks.
SPARE_SHARE = 0.02
SPARE_BYTES = 2_000_000
ASSUMED_GPU_RATE = 50e12  # operations a second
PROBED_BYTES = 1 << 25  # that are written to time a disk
PROBED_ELEMENTS = 1 << 20  # that are computed with to time the processor
READING = 1 / 3  # the time to read a byte, as a share of that to write and flush one


@dataclass(frozen=True)
class Estimates:
    """The time, memory and disk that a plan will take if the cache holds nothing."""

    plan: Plan

    @cached_property
    def _sizes(self) -> list[int]:
        """The number of elements of each tensor that is computed."""
        return [math.prod(node.shape) for node in self.plan.nodes if isinstance(node, Entry)]

    def memory(self) -> int:
        """Returns the peak of RAM, in bytes. On a Mac that includes the GPU's part.

        The peak comes with the costliest work, or with the tensors in flight while writing.
        """
        settings = self.plan.session.settings
        per_thread = 3 * max(self._sizes, default=0) + 2 * TASK_BYTES
        for_writing = (settings.workers + 1) * per_thread
        for_work = max((work.cost.memory for work in self.plan.work), default=0)
        for_the_gpu = self.gpu_memory()
        if for_the_gpu and has_own_memory(settings.device_type):
            for_the_gpu = CUDA_BYTES
        return INTERPRETER_BYTES + for_the_gpu + max(for_writing, for_work)

    def gpu_memory(self) -> int:
        return max((work.cost.gpu_memory for work in self.plan.work), default=0)

    def seconds(self) -> dict[str, float]:
        """Returns the time of the work that is still to do, by label."""
        seconds: dict[str, float] = {}
        for (label, _), amount in self.seconds_by_piece().items():
            seconds[label] = seconds.get(label, 0) + amount
        return seconds

    def seconds_by_piece(self) -> dict[tuple[str, Hashable], float]:
        """Returns that time by label and piece. A piece that several plans have is done once."""
        pieces: dict[tuple[str, Hashable], float] = {}
        for work in self.plan.work:
            if work.is_done:
                continue
            for piece, amount in work.pieces(work.cost.seconds).items():
                pieces[work.label, piece] = amount
        if self.plan.output_bytes():
            pieces["write", self.plan.session.output.path] = self._writing_seconds()
        return pieces

    def _writing_seconds(self) -> float:
        """Returns the time to read the inputs, compute the lazy tensors, and write them."""
        session = self.plan.session
        inputs = session.inputs.declared.values()
        input_bytes = sum(source.stamp.size for source in inputs if source.stamp)
        read_bytes = input_bytes + sum(self._downloads.values())
        moved_bytes = self.plan.output_bytes() + READING * read_bytes
        moving = moved_bytes * seconds_per_byte(_existing(session.output.path.parent))
        computing = sum(self._sizes) * seconds_per_element() + self._lazy_seconds
        return computing + moving

    @cached_property
    def _lazy_seconds(self) -> float:
        """The time that the plan's work adds to the writing of the files."""
        return sum(_total(work, work.cost.writing_seconds) for work in self.plan.work)

    def assumed_operations(self) -> float:
        """Returns the number of operations that fall to a GPU that this machine lacks.

        Such a GPU cannot be probed, so its time is given at ASSUMED_GPU_RATE.
        """
        if not self.plan.session.settings.lacks_its_gpu:
            return 0
        passes = sum(amount for label, amount in self.seconds().items() if label != "write")
        return (passes + self._lazy_seconds) * ASSUMED_GPU_RATE

    @cached_property
    def _downloads(self) -> dict[tuple[Path, Hashable], float]:
        """The bytes to download, by folder and piece."""
        downloads: dict[tuple[Path, Hashable], float] = {}
        for work in self.plan.work:
            if not work.cost.download:
                continue
            folder, estimate = work.cost.download
            for piece, count in work.pieces(estimate).items():
                downloads[folder, piece] = count
        return downloads

    def disk(self) -> list[tuple[Path, int]]:
        """Returns the most bytes that the run adds to each folder."""
        totals: Counter[Path] = Counter()
        for (folder, _), count in self.disk_by_piece.items():
            totals[folder] += count
        return list(totals.items())

    @cached_property
    def disk_by_piece(self) -> dict[tuple[Path, Hashable], int]:
        """Those bytes by folder and piece. A piece that several plans have is stored once."""
        session = self.plan.session
        pieces: dict[tuple[Path, Hashable], float] = {}
        pieces[session.output.path, "output"] = self._disk_for_output()
        pieces |= self._downloads
        cache_root = session.cache.root.absolute()
        for work in self.plan.work:
            for piece, count in work.pieces(work.cost.cached).items():
                pieces[cache_root, piece] = count

        with_spare = {key: int(count * (1 + SPARE_SHARE)) for key, count in pieces.items()}
        with_spare[cache_root, "spare"] = SPARE_BYTES
        for folder, _ in pieces:
            with_spare[folder, "spare"] = SPARE_BYTES
        return with_spare

    def _disk_for_output(self) -> float:
        """Returns the bytes of the output's files, and of the scratch files beside them."""
        outputs = self.plan.session.outputs
        written = 0
        for content in outputs.files.values():
            if isinstance(content, bytes):
                written += len(content)
            elif isinstance(content, Path):
                written += content.stat().st_size
        written += sum(file.container.size for file in outputs.tensor_files.values())
        copied = sum(_total(work, work.cost.copied) for work in self.plan.work)
        scratch = max((work.cost.scratch for work in self.plan.work), default=0)
        return written + copied + scratch

    def check_disk(self) -> None:
        """Refuses a run for which one of its disks lacks the room."""
        already_cached = self._already_cached()
        cache_root = self.plan.session.cache.root.absolute()
        needs: Counter[int] = Counter()  # by disk, as several folders may lie on one
        for path, count in self.disk():
            if path == cache_root:
                count = max(count - already_cached, 0)
            folder = _existing(path)
            disk = folder.stat().st_dev
            needs[disk] += count
            free = shutil.disk_usage(folder).free
            if needs[disk] > free:
                raise UserError(
                    f"The run needs {size(needs[disk])} in {folder}, which has {size(free)} free. "
                    "Free some space, or put output, cache.dir or the Hub's cache (HF_HOME) "
                    "on another disk."
                )

    def _already_cached(self) -> int:
        """Returns the bytes in the cache if a part of what the run caches may be there, or else 0.

        That part comes from a run that was stopped and left its log, or from another point of
        the sweep. Which results it is, is not checked: the whole cache counts, as an upper bound.
        """
        session = self.plan.session
        other_manifests = session.output.path.parent.glob(f"*/{NAME}")
        has_points_before = bool(session.wishes) and any(other_manifests)
        if not (session.output.log.exists() or has_points_before):
            return 0
        return sum(kind["bytes"] for kind in contents(session.cache.root).values())


def _total(work: Work[Any], estimate: Estimate | None) -> float:
    """Returns one of a work's estimates, summed over its pieces."""
    return sum(work.pieces(estimate).values())


def _existing(path: Path) -> Path:
    """Returns the path, or the nearest folder above it that exists."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def timed(action: Callable[[], object], times: int = 3) -> float:
    """Returns the seconds of the fastest of a few calls, as the first also sets things up."""

    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return min(once() for _ in range(times))


@cache
def seconds_per_element() -> float:
    """Measures the time, for each element, of one step on a weight, which takes a few passes."""
    values = torch.ones(PROBED_ELEMENTS, dtype=torch.bfloat16)
    wide = torch.empty(PROBED_ELEMENTS)

    def step() -> None:
        wide.copy_(values)
        wide.mul_(1)
        values.copy_(wide)

    return 2 * timed(step, times=5) / len(values)


@cache
def seconds_per_byte(folder: Path) -> float:
    """Measures the time to write and flush a byte in the folder, with a file that has no name.

    A folder that cannot be written to gives 0, and is refused by the run itself.
    """
    with suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        mebibyte = os.urandom(1 << 20)
        block = mebibyte * (PROBED_BYTES // len(mebibyte))

        def write() -> None:
            file.write(block)
            os.fsync(file.fileno())

        return timed(write, times=2) / PROBED_BYTES
    return 0.0
