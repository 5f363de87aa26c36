"""Float32 that is float32, whatever the program around a run has set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pipeline.lazy import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Training code often allows TF32, which keeps 10 bits. A Hessian summed or factorized so may be far off."""
    backends: Any = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as undo:
        for each in settings:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # torch has an older setting too, which must agree with those, and which it refuses to tell if it does not.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for each in settings:
            each.fp32_precision = "ieee"
        for kind in ("cpu", "cuda", "mps"):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield


@contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """A GPU's fused attention, and some of cuDNN's convolutions, add their gradients up in whatever order comes.

    torch's own switch for this refuses cumulative sums, which recurrent layers need.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with ExitStack() as undo:
        if device.type != "cpu":
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
            undo.callback(
                setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic
            )
            torch.backends.cudnn.deterministic = True
        yield
