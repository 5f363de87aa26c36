"""The time that export.like takes to find its matrices, beside that of reading both files twice
from the disk.

usage: matching.py MODEL FLOAT_GGUF
"""

import os
import sys
import time
from pathlib import Path

from common import downloaded, row, table

from pipeline.plan import make_plan
from pipeline.system import peak_memory
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse

model, floats = downloaded(sys.argv[1]), Path(sys.argv[2])
files = [*model.glob("*.safetensors"), floats]


def read_all() -> None:
    for path in files:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def seconds_of(function) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


plan = make_plan(
    compose(parse(["recipe=gguf", f"model.path={model}", f"export.like={floats}"])).job
)
(matching,) = plan.session.decisions.first.values()


def forget() -> None:
    """As if the files were larger than the RAM."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


table("Files", "Matching", "Reading both twice", "Memory added")
before = peak_memory()
forget()
reading = 2 * seconds_of(read_all)
forget()
size, seconds = sum(path.stat().st_size for path in files), seconds_of(matching.result)
row(
    f"{size / 1e9:.1f} GB",
    f"{seconds:.2f} s",
    f"{reading:.2f} s",
    f"{(peak_memory() - before) / 1e6:.0f} MB",
)
