"""The KV scales in an AMMO or ModelOpt export, or in our own rank files."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pipeline.errors import UserError, listed, reading
from pipeline.files import read_json
from pipeline.ranks import Layout
from pipeline.recipe_file import escaped
from pipeline.system import listing
from stages.families import built_in
from stages.models.family import Family
from stages.sources.weights import open_weights

TYPES = ("safetensors", "bin", "pt", "npz")
_TRAINING = re.compile(r"optimizer|scheduler|training_args|scaler|rng_state")
_SCALE = re.compile(r"layers[.:](\d+)[.:].*?(kv|k|v)_cache_scaling_factor$")
_UNRELATED = re.compile(r"tokenizer|vocab|quantkiln\.json|generation_config|\.index\.json")
_KEYS = {  # in both generations of exports
    "model type": ("model_type", "decoder", "layers.0.decoder_type"),
    "architecture": ("architecture",),
    "TP size": ("tensor_parallel", "mapping.tp_size"),
    "PP size": ("pipeline_parallel", "mapping.pp_size"),
    "world size": ("mapping.world_size",),
    "dtype": ("dtype",),
    "number of layers": ("num_hidden_layers",),
    "KV type": ("quantization.kv_cache_quant_algo", "layers.0.attention.kv_cache_dtype"),
}


@dataclass(frozen=True)
class Metadata:
    """What the JSON files beside the weights say, and which of them says it."""

    values: dict[str, tuple[Any, Path]]

    @staticmethod
    def beside(folder: Path) -> Metadata:
        values: dict[str, tuple[Any, Path]] = {}
        for path in listing(folder, "*.json"):
            content = {} if _UNRELATED.search(path.name) else read_json(path)
            for what, value in () if "kv_cache" in content else _statements(content):
                if what.endswith(("size", "layers")) and (
                    type(value) is not int or not 0 < value < 1 << 16
                ):
                    raise UserError(f"{path} gives the {what} as {value!r}. Correct it.")
                earlier, where = values.setdefault(what, (value, path))
                if str(earlier).lower() != str(value).lower():
                    raise UserError(
                        f"{where} gives the {what} as {earlier}, and {path} as {value}. Correct or remove one."
                    )
        return Metadata(values)

    def get(self, what: str, default: Any = None) -> Any:
        return self.values[what][0] if what in self.values else default

    def check(self, what: str, actual: object, origin: str) -> None:
        if actual is not None and self.get(what, actual) != actual:
            raise UserError(
                f"{self.values[what][1]} gives the {what} as {self.get(what)}, but {origin} {actual}."
            )

    def model_type(self, given: str | None) -> str:
        if (self.get("model type"), given) not in (
            ("llama", "mistral"),
            ("llama", "xverse"),
        ):  # AMMO labels these so
            self.check("model type", given, "scales.model_type is")
        declared = (family.rank_files for family in built_in(Family) if family.rank_files)
        by_class = next(
            (each.model_type for each in declared if each.served_as == self.get("architecture")),
            None,
        )
        if not (found := given or self.get("model type") or by_class):
            raise UserError(
                "No JSON file beside the weights gives the model type. Set scales.model_type."
            )
        return str(found)


def _statements(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    layers, sections = (
        content.get("layers"),
        {path.partition(".")[0] for paths in _KEYS.values() for path in paths},
    )
    part = {key: content.get(key) for key in sections} | {
        "layers": layers[:1] if isinstance(layers, list) else None
    }
    tree = OmegaConf.create(escaped(part))
    for what, paths in _KEYS.items():
        yield from (
            (what, value) for path in paths if (value := OmegaConf.select(tree, path)) is not None
        )
    if isinstance(layers, list) and content.get("pipeline_parallel", 1) == 1:
        yield "number of layers", len(layers)


def rank_files(folder: Path, load_format: str) -> list[Path]:
    """In the order of their ranks."""
    usable = [
        path
        for path in listing(folder)
        if path.is_file() and not _TRAINING.match(path.name.lower())
    ]
    types = TYPES if load_format == "auto" else (load_format,)
    files = next(
        (
            found
            for each in types
            if (found := [p for p in usable if p.suffix.lower() == f".{each}"])
        ),
        [],
    )
    if not files:
        raise UserError(
            f"{folder} has no weight file of type {listed(types)}. Check model.path and scales.load_format."
        )
    ranks: dict[int, Path] = {}
    for path in files:
        match = re.search(r"rank[_-]?(\d+)", path.name, re.IGNORECASE)
        if not match and len(files) > 1:
            raise UserError(
                f"The name of {path} does not say its rank. Name the files rank0, rank1 and so on."
            )
        if (other := ranks.setdefault(int(match[1]) if match else 0, path)) != path:
            raise UserError(f"{other} and {path} are the same rank. Remove one.")
    if missing := [rank for rank in range(len(ranks)) if rank not in ranks]:
        raise UserError(
            f"{folder} has {ranks[max(ranks)].name}, but no file for rank {missing[0]}. Restore it."
        )
    return [ranks[rank] for rank in range(len(ranks))]


def scales_by_rank(files: list[Path], metadata: Metadata, tp: int | None) -> list[list[float]]:
    """For each TP rank, the scales of all layers."""
    metadata.check("TP size", tp, "scales.tp is")
    pp, present = metadata.get("PP size", 1), f"the files up to {files[-1]}"
    layout = Layout(tp or metadata.get("TP size") or max(1, len(files) // pp), pp)
    if layout.tp * layout.pp != len(files):
        raise UserError(
            f"tp {layout.tp} and pp {pp} need {layout.tp * pp} ranks, but {present} are {len(files)}. Check them."
        )
    metadata.check("world size", len(files), f"{present} are")
    scales: list[list[float]] = [[] for _ in range(layout.tp)]
    expected = metadata.get("number of layers")
    for rank, path in zip(layout.ranks(), files, strict=True):
        found, mine = _scales_in(path), scales[rank.tp]
        first = (
            len(mine) if min(found) == len(mine) else 0
        )  # a stage's layers may be numbered globally, or from 0
        count = (
            max(found) + 1 - first
            if expected is None
            else expected // pp + (rank.pp < expected % pp)
        )
        count = len(scales[0]) - len(mine) if rank.tp else count
        if missing := [
            layer for layer in range(first, first + min(count, 1 << 16)) if layer not in found
        ]:
            raise UserError(
                f"{path} has no KV scale for layer {missing[0]}. Export the model again."
            )
        if len(found) != count:
            raise UserError(
                f"{path} has KV scales for {len(found)} layers, where the other files say {count}. Check them."
            )
        mine += [found[layer] for layer in sorted(found)]
    return scales


def _scales_in(path: Path) -> dict[int, float]:
    parts: dict[tuple[int, str], float] = {}
    for name, entry in open_weights(path).items():
        if match := _SCALE.search(name):
            with reading(path, "Export the model again."):
                value = float(entry.read()) if math.prod(entry.shape) == 1 else math.nan
            if not 0 < value < math.inf:
                raise UserError(
                    f"{name} in {path} is not one positive finite number. Export the model again."
                )
            if (int(match[1]), match[2]) in parts:
                raise UserError(
                    f"{path} has two KV scales for layer {int(match[1])}. Export the model again."
                )
            parts[int(match[1]), match[2]] = value
    if not parts:
        raise UserError(
            f"{path} has no KV-cache scales. Export it with a quantized KV cache, or use recipe=kv_scales."
        )
    scales: dict[int, float] = {}
    for (layer, _), value in parts.items():
        scales[layer] = max(value, scales.get(layer, 0.0))
    return scales
