"""Attention: seeing the queries, keys and values that it gets, and running it in another dtype.

A *tap* is a function that stands between an attention module and transformers' attention function.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_NAME = "quantkiln"
Tap = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]
"""Is given q, k and v after clipping, norm and RoPE, and returns what attention is to use.

Each is [batch, heads, tokens, head size].
"""


def _tapped(module: Any, *arguments: Any, **options: Any) -> Any:
    """The attention function of a module that has a tap."""
    heads = module.tap(*arguments[:3])
    return module.attend(module, *heads, *arguments[3:], **options)


# transformers looks an attention function up by the name in a module's config, which `install_tap`
# sets to this one.
AttentionInterface.register(_NAME, _tapped)


def install_tap(module: Any, tap: Tap) -> None:
    """Makes an attention module pass its q, k and v through `tap`.

    Only this module's config changes, so the model goes on making masks for the function that
    really attends.
    """
    modeling_file = sys.modules[type(module).__module__]
    eager = getattr(modeling_file, "eager_attention_forward", None)
    module.attend = ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation, eager)
    module.tap = tap
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = _NAME


class AttentionIn(TorchFunctionMode):
    """Runs fused attention in `dtype`, and leaves the rest of a layer in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs)
        arguments = [self._cast(value) for value in args]
        options = {name: self._cast(value) for name, value in kwargs.items()}
        # In float32, CUDA's only kernel for grouped queries holds every score at once. So the heads
        # of k and v are repeated to match those of q.
        if self.dtype == torch.float32 and options.pop("enable_gqa", False):
            copies = arguments[0].shape[1] // arguments[1].shape[1]
            arguments[1:3] = [heads.repeat_interleave(copies, 1) for heads in arguments[1:3]]
        return function(*arguments, **options).float()

    def _cast(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        return value
