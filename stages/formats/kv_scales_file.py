"""kv_cache_scales.json. An engine only logs a bad one and serves with 1.0, so every rule is checked here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.errors import UserError, refuse
from pipeline.files import json_bytes
from pipeline.text import any_path

NAME, DTYPE = "kv_cache_scales.json", "float8_e4m3fn"


def check_name(name: str) -> None:
    if (
        any_path(name).name != name
        or not name.endswith(".json")
        or name in ("config.json", "quantkiln.json")
    ):
        raise UserError(f"scales.name={name} must be a file name of its own that ends in .json.")


def as_bytes(model_type: str, scales: Sequence[Sequence[float]]) -> bytes:
    """`scales` is by rank, then by layer."""
    factors = {
        str(rank): {str(layer): scale for layer, scale in enumerate(each)}
        for rank, each in enumerate(scales)
    }
    content = {"model_type": model_type, "kv_cache": {"dtype": DTYPE, "scaling_factor": factors}}
    refuse(violations(content))
    return json_bytes(content)


def violations(content: Mapping[str, Any]) -> Iterator[str]:
    if not isinstance(content.get("model_type"), str):
        yield "The KV scales have no model_type."
    if content["kv_cache"]["dtype"] != DTYPE:
        yield f"The KV scales' dtype is not {DTYPE}."
    ranks = content["kv_cache"]["scaling_factor"]
    if not ranks or set(ranks) != set(map(str, range(len(ranks)))):
        yield "The KV scales' ranks do not count from 0."
    for rank, layers in ranks.items():
        if not layers or set(layers) != set(map(str, range(max(map(len, ranks.values()))))):
            yield f"The KV scales of rank {rank} do not cover every layer."
        if not all(isinstance(scale, float) and 0 < scale < math.inf for scale in layers.values()):
            yield f"A KV scale of rank {rank} is not a positive finite number."
