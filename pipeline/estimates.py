"""What a planned job will take on this machine: time, memory and disk."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from rich.filesize import decimal as size

from pipeline.cache import contents
from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.plan import Plan
from pipeline.pull import TASK_BYTES

INTERPRETER_BYTES = 270_000_000  # Python with torch imported
CUDA_BYTES = 1_000_000_000  # of the host's memory, for CUDA's libraries
SPARE_SHARE, SPARE_BYTES = 0.02, 2_000_000  # of disk, for the cache's headers, the manifest and half-filled blocks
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
        """The costliest work, or the tensors that are in flight while writing."""
        writing = (self.plan.session.settings.workers + 1) * (3 * max(self._sizes, default=0) + 2 * TASK_BYTES)
        most = max((work.memory for work in self.plan.work), default=0)
        return INTERPRETER_BYTES + (CUDA_BYTES if self.gpu_memory() else 0) + max(writing, most)

    def gpu_memory(self) -> int:
        return max((work.gpu_memory for work in self.plan.work), default=0)

    def seconds(self) -> dict[str, float]:
        """By label, of the work that is still to do."""
        session, found = self.plan.session, dict[str, float]()
        for work in self.plan.work:
            if work.seconds and not work.is_done:
                found[work.label] = found.get(work.label, 0) + work.seconds()
        if self.plan.output_bytes():
            read = sum(stamp[2] for each in session.inputs.declared.values() if (stamp := each.stamp))
            moved = self.plan.output_bytes() + READING * (read + sum(count for _, count in self._downloads))
            computing = sum(self._sizes) * seconds_per_element() + sum(each() for each in session.report.lazy_seconds)
            found["write"] = computing + moved * seconds_per_byte(_existing(session.output.path.parent))
        return found

    @cached_property
    def _downloads(self) -> list[tuple[Path, int]]:
        return [(folder, count()) for folder, count in self.plan.session.report.downloads.values()]

    def disk(self) -> list[tuple[Path, int]]:
        """The most bytes that the run adds to each folder."""
        session, work = self.plan.session, self.plan.work
        small = (each for each in session.outputs.files.values() if isinstance(each, bytes | Path))
        written = sum(len(each) if isinstance(each, bytes) else each.stat().st_size for each in small)
        written += sum(file.container.size for file in session.outputs.tensor_files.values())
        written += sum(count() for count in session.report.later_files)
        needs = [
            (session.output.path, written + max((each.disk for each in work), default=0)),
            (session.cache.root.absolute(), sum(each.cached for each in work)),
        ]
        return [(path, int(count * (1 + SPARE_SHARE)) + SPARE_BYTES) for path, count in (*needs, *self._downloads)]

    def check_disk(self) -> None:
        session, needs = self.plan.session, Counter[int]()
        # A run that was stopped has left its log, and a part of what it caches.
        held = (
            sum(each["bytes"] for each in contents(session.cache.root).values()) if session.output.log.exists() else 0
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
