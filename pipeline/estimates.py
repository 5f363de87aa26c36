"""What a planned job will take on this machine: time, memory and disk."""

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

from rich.filesize import decimal as size

from pipeline.cache import contents
from pipeline.devices import has_own_memory
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.manifest import NAME
from pipeline.plan import Plan
from pipeline.pull import TASK_BYTES

INTERPRETER_BYTES = 270_000_000  # Python with torch imported
CUDA_BYTES = 1_000_000_000  # of the host's memory, for CUDA's libraries
SPARE_SHARE, SPARE_BYTES = (
    0.02,
    2_000_000,
)  # of disk, for the cache's headers, the manifest and half-filled blocks
ASSUMED_GPU_RATE = 50e12  # operations a second
PROBED_BYTES = 1 << 25
READING = 1 / 3  # the time to read a byte, as a share of that to write and flush one


@dataclass(frozen=True)
class Estimates:
    """As if the cache held nothing."""

    plan: Plan

    @cached_property
    def _sizes(self) -> list[int]:
        """Of each tensor that is computed."""
        return [math.prod(node.shape) for node in self.plan.nodes if isinstance(node, Entry)]

    def memory(self) -> int:
        """The costliest work, or the tensors that are in flight while writing. On a Mac, with the GPU's part."""
        writing = (self.plan.session.settings.workers + 1) * (
            3 * max(self._sizes, default=0) + 2 * TASK_BYTES
        )
        most = max((work.cost.memory for work in self.plan.work), default=0)
        for_the_gpu = self.gpu_memory()
        if for_the_gpu and has_own_memory(self.plan.session.settings.device_type):
            for_the_gpu = CUDA_BYTES
        return INTERPRETER_BYTES + for_the_gpu + max(writing, most)

    def gpu_memory(self) -> int:
        return max((work.cost.gpu_memory for work in self.plan.work), default=0)

    def seconds(self) -> dict[str, float]:
        """By label, of the work that is still to do."""
        seconds: dict[str, float] = {}
        for (label, _), amount in self.seconds_by_piece().items():
            seconds[label] = seconds.get(label, 0) + amount
        return seconds

    def seconds_by_piece(self) -> dict[tuple[str, Hashable], float]:
        """By label and piece. A piece that several plans have is done once."""
        plan, session = self.plan, self.plan.session
        pieces: dict[tuple[str, Hashable], float] = {}
        for work in plan.work:
            if not work.is_done:
                pieces |= {
                    (work.label, piece): amount
                    for piece, amount in work.pieces(work.cost.seconds).items()
                }
        if plan.output_bytes():
            read = sum(
                stamp[2] for source in session.inputs.declared.values() if (stamp := source.stamp)
            )
            moved = plan.output_bytes() + READING * (read + sum(self._downloads.values()))
            writing = moved * seconds_per_byte(_existing(session.output.path.parent))
            computing = sum(self._sizes) * seconds_per_element() + self._lazy_seconds
            pieces["write", session.output.path] = computing + writing
        return pieces

    @cached_property
    def _lazy_seconds(self) -> float:
        return sum(sum(work.pieces(work.cost.writing_seconds).values()) for work in self.plan.work)

    def assumed_operations(self) -> float:
        """The arithmetic of a GPU that is not there, whose time is therefore given at ASSUMED_GPU_RATE."""
        if not self.plan.session.settings.lacks_its_gpu:
            return 0
        passes = sum(amount for label, amount in self.seconds().items() if label != "write")
        return (passes + self._lazy_seconds) * ASSUMED_GPU_RATE

    @cached_property
    def _downloads(self) -> dict[tuple[Path, Hashable], float]:
        """By folder and piece."""
        downloads: dict[tuple[Path, Hashable], float] = {}
        for work in self.plan.work:
            if work.cost.download:
                folder, estimate = work.cost.download
                downloads |= {
                    (folder, piece): count for piece, count in work.pieces(estimate).items()
                }
        return downloads

    def disk(self) -> list[tuple[Path, int]]:
        """The most bytes that the run adds to each folder."""
        totals = Counter[Path]()
        for (folder, _), count in self.disk_by_piece.items():
            totals[folder] += count
        return list(totals.items())

    @cached_property
    def disk_by_piece(self) -> dict[tuple[Path, Hashable], int]:
        """By folder and piece. A piece that several plans have is stored once."""
        session = self.plan.session
        small = (
            content
            for content in session.outputs.files.values()
            if isinstance(content, bytes | Path)
        )
        written = sum(
            len(content) if isinstance(content, bytes) else content.stat().st_size
            for content in small
        )
        written += sum(file.container.size for file in session.outputs.tensor_files.values())
        copied = sum(sum(work.pieces(work.cost.copied).values()) for work in self.plan.work)
        scratch = max((work.cost.scratch for work in self.plan.work), default=0)
        pieces: dict[tuple[Path, Hashable], float] = {
            (session.output.path, "output"): written + copied + scratch
        }
        pieces |= self._downloads
        cache = session.cache.root.absolute()
        for work in self.plan.work:
            pieces |= {
                (cache, piece): count for piece, count in work.pieces(work.cost.cached).items()
            }
        spare = {
            (folder, "spare"): SPARE_BYTES for folder in (cache, *(folder for folder, _ in pieces))
        }
        return {key: int(count * (1 + SPARE_SHARE)) for key, count in pieces.items()} | spare

    def check_disk(self) -> None:
        session, needs = self.plan.session, Counter[int]()
        # A part of what it caches may be there: from a run that was stopped and left its log, or from another point.
        has_points_before = bool(session.wishes) and any(
            session.output.path.parent.glob(f"*/{NAME}")
        )
        is_begun = session.output.log.exists() or has_points_before
        held = (
            sum(kind["bytes"] for kind in contents(session.cache.root).values()) if is_begun else 0
        )
        for path, count in self.disk():
            count = max(count - held, 0) if path == session.cache.root.absolute() else count
            folder = _existing(path)
            needs[disk := folder.stat().st_dev] += count
            if needs[disk] > (free := shutil.disk_usage(folder).free):
                raise UserError(
                    f"The run needs {size(needs[disk])} in {folder}, which has {size(free)} free. "
                    "Free some space, or put output, cache.dir or the Hub's cache (HF_HOME) on another disk."
                )


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def timed(action: Callable[[], object], times: int = 3) -> float:
    """The least of a few times, as the first call also sets things up."""

    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return min(once() for _ in range(times))


@cache
def seconds_per_element() -> float:
    """Of one step on a weight, which takes a few passes over it."""
    values, wide = torch.ones(1 << 20, dtype=torch.bfloat16), torch.empty(1 << 20)
    return 2 * timed(lambda: values.copy_(wide.copy_(values).mul_(1)), 5) / len(values)


@cache
def seconds_per_byte(folder: Path) -> float:
    """By a file without a name. A folder that cannot be written to is refused by the run itself."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        block = os.urandom(1 << 20) * (PROBED_BYTES >> 20)

        def write() -> None:
            file.write(block)
            os.fsync(file.fileno())

        return timed(write, 2) / PROBED_BYTES
    return 0.0
