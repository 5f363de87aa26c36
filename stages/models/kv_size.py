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

STEP = 256  # tokens by which an engine's cache grows
USUAL_CONTEXT = 8192
_FUSED = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")  # names of a joint q, k and v layer


@dataclass(frozen=True)
class KvSize:
    """The size of one sequence's KV cache, in 16 bits or as the checkpoint has it quantized.

    A recurrent layer's state is not counted.
    """

    kv_bytes_per_token: int  # in the layers that keep every token
    kv_bytes_in_windows: int  # in the layers with a sliding window, once those are full
    kv_window: int  # the tokens that fill them

    @staticmethod
    def of(store: Store, held_for_window: Callable[[str, int], int | None]) -> KvSize:
        """Works out the size for a store's model.

        `held_for_window(model_type, window)` gives the number of tokens that the engine keeps in a
        layer with that sliding window, or None if it keeps them all.
        """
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
        """The cache's bytes for a context of that many tokens."""
        room = in_steps(tokens)
        in_windows = self.kv_bytes_in_windows * min(room, self.kv_window) // max(self.kv_window, 1)
        return self.kv_bytes_per_token * room + in_windows


def in_steps(tokens: int) -> int:
    """Rounds tokens up to the room that llama.cpp and mlx-lm make. vLLM's steps are finer."""
    return math.ceil(tokens / STEP) * STEP


def _cached_layers(model: Model) -> Iterator[tuple[int, int | None]]:
    """Yields for each layer the number of values that a token takes there, and its window."""
    sizes = model.table.sizes
    # A spec has one window for all layers. Only the config tells which layers slide.
    if model.declaration and not (model.spec.sliding_window and model.source_config):
        values = 2 * sizes.kv_heads * sizes.head_size
        for _ in range(sizes.layers):
            yield values, model.spec.sliding_window
        return
    config = model.live_config().get_text_config()

    def setting(key: str) -> Any:
        return vars(config).get(config.attribute_map.get(key, key))

    windows = {
        "sliding_attention": setting("sliding_window"),
        "chunked_attention": setting("attention_chunk_size"),
    }
    kinds = dict(enumerate(setting("layer_types") or ()))
    sharing_layers = setting("num_kv_shared_layers") or 0
    for layer in range(sizes.layers - sharing_layers):
        # Without layer_types, a config's sliding_window holds in every layer, if it has one.
        kind = kinds.get(layer, "sliding_attention")
        yield _values_per_token(model, layer), windows.get(kind)


def _values_per_token(model: Model, layer: int) -> int:
    """The number of values that a layer caches for each token, told from its weights' rows."""
    sizes = model.table.sizes
    rows = Counter[str]()
    for info in model.table.by_layer[layer]:  # a layer may have several attentions
        if info.kind == "linear":
            rows[info.part] += info.shape[0]
    if "kv_a_proj_with_mqa" in rows:  # latent attention caches this one's output
        return rows["kv_a_proj_with_mqa"]
    if "k" in rows:
        return rows["k"] + rows.get("v", rows["k"])
    if fused_rows := next((rows[name] for name in _FUSED if name in rows), None):
        return fused_rows - sizes.heads * sizes.head_size  # all but the queries
    # A layer with queries alone reads an earlier layer's keys and values.
    if "q" in rows or layer not in model.table.attention:
        return 0
    return 2 * sizes.kv_heads * sizes.head_size
