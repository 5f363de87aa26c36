"""Float32 that is float32, whatever the program around a run has set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pipeline.lazy import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 and autocast off for the length of the block.

    Training code often allows TF32, which keeps 10 bits. A Hessian summed or factorized so may be
    far off.
    """
    backends: Any = torch.backends
    matmuls = (backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as undo:
        for matmul in matmuls:
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        # torch's older setting, `float32_matmul_precision`, must agree with `fp32_precision`. If
        # the caller has left them at odds, its getter raises, and there is nothing to restore.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for matmul in matmuls:
            matmul.fp32_precision = "ieee"
        for kind in ("cpu", "cuda", "mps"):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield


@contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """Makes a GPU give the same gradients every time, for the length of the block.

    Its fused attention, and some of cuDNN's convolutions, add their gradients up in whatever order
    comes. `torch.use_deterministic_algorithms` is not used, as it refuses cumulative sums, which
    recurrent layers need.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with ExitStack() as undo:
        if device.type != "cpu":
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
            cudnn = torch.backends.cudnn
            undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
        yield
