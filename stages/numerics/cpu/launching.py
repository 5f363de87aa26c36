"""How kernels are compiled, and run on as many threads as torch has."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import torch

from pipeline.digest import digest_of, file_digest

# Where numba finds no OpenMP, its own pool of threads ends the process if two kernels run at once.
_ONE_AT_A_TIME = threading.Lock()
_FOLDER = Path(__file__).parent
_SOURCE_FILES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.with_name("grids.py")]
_SOURCES_DIGEST = digest_of([file_digest(path) for path in _SOURCE_FILES])[:12]


def compiled(function: Callable[..., Any]) -> Any:
    """Makes a function that kernels can call."""
    return numba.njit(function, error_model="numpy", forceinline=True)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Makes a function that takes tensors, and shares its `prange` loops among the threads.

    It is compiled on its first call, and the machine code is kept for later processes.
    """
    # numba keeps the code under this name. By itself it would notice a change to the kernel's own
    # file only.
    function.__qualname__ += f"_{_SOURCES_DIGEST}"
    dispatcher = numba.njit(function, parallel=True, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # no folder can be written to, so each process compiles for itself
        dispatcher.enable_caching()

    def launch(*arguments: Any) -> None:
        arrays = [_as_array(argument) for argument in arguments]
        with _ONE_AT_A_TIME:
            _use_torchs_thread_count()
            dispatcher(*arrays)

    return launch


def _as_array(argument: Any) -> Any:
    return argument.numpy() if isinstance(argument, torch.Tensor) else argument


def _use_torchs_thread_count() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Both share OpenMP, and numba sets its count when it starts.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
