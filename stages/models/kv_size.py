"""The size of a model's KV cache when it is served."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.store import Store
from stages.models.kv_scales import KV
from stages.models.model import Model, model_of

STEP = 256  # tokens
USUAL_CONTEXT = 8192
_FUSED = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")


@dataclass(frozen=True)
class KvSize:
    """For one sequence, in 16 bits or as the checkpoint has it quantized. A recurrent layer's state is not counted."""

    kv_bytes_per_token: int  # in the layers that keep every token
    kv_bytes_in_windows: int  # in the layers with a sliding window, once those are full
    kv_window: int  # the tokens that fill them

    @staticmethod
    def of(store: Store, held_for_window: Callable[[str, int], int | None]) -> KvSize:
        """The function gives the tokens that an engine holds for a family's window, or None if it holds them all."""
        model = model_of(store)
        value_bytes = 1 if KV.get(store) else 2
        per_token = in_windows = longest = 0
        for values, window in _cached_layers(model):
            held = held_for_window(model.text_type, window) if window else None
            if values and held and held < model.positions:
                in_windows += value_bytes * values * held
                longest = max(longest, held)
            else:
                per_token += value_bytes * values
        return KvSize(per_token, in_windows, longest)

    def at(self, tokens: int) -> int:
        room = in_steps(tokens)
        in_windows = self.kv_bytes_in_windows * min(room, self.kv_window) // max(self.kv_window, 1)
        return self.kv_bytes_per_token * room + in_windows


def in_steps(tokens: int) -> int:
    """llama.cpp and mlx-lm make room for that many, and vLLM's steps are finer."""
    return math.ceil(tokens / STEP) * STEP


def _cached_layers(model: Model) -> Iterator[tuple[int, int | None]]:
    """For each layer: the values that a token takes there, and its window."""
    sizes = model.table.sizes
    if model.declaration and not (model.spec.sliding_window and model.source_config):
        yield from [
            (2 * sizes.kv_heads * sizes.head_size, model.spec.sliding_window)
        ] * sizes.layers
        return
    config = model.live_config().get_text_config()

    def setting(key: str) -> Any:
        return vars(config).get(config.attribute_map.get(key, key))

    windows = {
        "sliding_attention": setting("sliding_window"),
        "chunked_attention": setting("attention_chunk_size"),
    }
    kinds = dict(enumerate(setting("layer_types") or ()))
    for layer in range(sizes.layers - (setting("num_kv_shared_layers") or 0)):
        yield _values_per_token(model, layer), windows.get(kinds.get(layer, "sliding_attention"))


def _values_per_token(model: Model, layer: int) -> int:
    sizes = model.table.sizes
    rows = Counter[str]()
    for info in model.table.by_layer[layer]:  # a layer may have several attentions
        rows.update({info.part: info.shape[0]} if info.kind == "linear" else {})
    if "kv_a_proj_with_mqa" in rows:  # latent attention caches this one's output
        return rows["kv_a_proj_with_mqa"]
    if "k" in rows:
        return rows["k"] + rows.get("v", rows["k"])
    if fused := next((rows[name] for name in _FUSED if name in rows), None):
        return fused - sizes.heads * sizes.head_size
    # A layer with queries alone reads an earlier layer's keys and values.
    return (
        0
        if "q" in rows or layer not in model.table.attention
        else 2 * sizes.kv_heads * sizes.head_size
    )
