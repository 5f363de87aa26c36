"""The file kv_cache_scales.json: the scale of an FP8 KV cache, for each TP rank and layer.

An engine only logs a bad one and serves with 1.0, so every rule is checked here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.errors import UserError, refuse
from pipeline.files import json_bytes
from pipeline.text import any_path

NAME = "kv_cache_scales.json"
DTYPE = "float8_e4m3fn"


def check_name(name: str) -> None:
    is_file_name = any_path(name).name == name
    is_taken = name in ("config.json", "quantkiln.json")
    if not is_file_name or not name.endswith(".json") or is_taken:
        raise UserError(f"scales.name={name} must be a file name of its own that ends in .json.")


def as_bytes(model_type: str, scales: Sequence[Sequence[float]]) -> bytes:
    """The file's content. `scales` is by rank, then by layer."""
    factors = {}
    for rank, rank_scales in enumerate(scales):
        factors[str(rank)] = {str(layer): scale for layer, scale in enumerate(rank_scales)}
    content = {"model_type": model_type, "kv_cache": {"dtype": DTYPE, "scaling_factor": factors}}
    refuse(violations(content))
    return json_bytes(content)


def violations(content: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each of the engine's rules that the content breaks."""
    if not isinstance(content.get("model_type"), str):
        yield "The KV scales have no model_type."
    if content["kv_cache"]["dtype"] != DTYPE:
        yield f"The KV scales' dtype is not {DTYPE}."
    ranks = content["kv_cache"]["scaling_factor"]
    if not ranks or set(ranks) != _numbers_below(len(ranks)):
        yield "The KV scales' ranks do not count from 0."
    for rank, layers in ranks.items():
        most_layers = max(map(len, ranks.values()))
        if not layers or set(layers) != _numbers_below(most_layers):
            yield f"The KV scales of rank {rank} do not cover every layer."
        if not all(isinstance(scale, float) and 0 < scale < math.inf for scale in layers.values()):
            yield f"A KV scale of rank {rank} is not a positive finite number."


def _numbers_below(count: int) -> set[str]:
    """The numbers from 0, as JSON keys."""
    return {str(number) for number in range(count)}
