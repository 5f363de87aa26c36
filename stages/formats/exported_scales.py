"""The KV scales in an AMMO or ModelOpt export, or in our own rank files.

AMMO is the earlier name of NVIDIA's ModelOpt. An export has a weight file for each tensor-parallel
(TP) and pipeline-parallel (PP) rank, and JSON files that describe them.
"""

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
_COUNT_LIMIT = 1 << 16  # no model has so many ranks or layers
_LABELLED_LLAMA = ("mistral", "xverse")  # AMMO gives these the model type llama
# The dotted paths at which the JSON files of older and newer exports state each fact.
_KEYS = {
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

    values: dict[str, tuple[Any, Path]]  # by the keys of `_KEYS`

    @staticmethod
    def beside(folder: Path) -> Metadata:
        """Reads the folder's JSON files, and refuses those that contradict each other."""
        values: dict[str, tuple[Any, Path]] = {}
        for path in listing(folder, "*.json"):
            if _UNRELATED.search(path.name):
                continue
            content = read_json(path)
            if "kv_cache" in content:  # a file of scales, such as we write
                continue
            for what, value in _statements(content):
                is_count = type(value) is int and 0 < value < _COUNT_LIMIT
                if what.endswith(("size", "layers")) and not is_count:
                    raise UserError(f"{path} gives the {what} as {value!r}. Correct it.")
                earlier, where = values.setdefault(what, (value, path))
                if str(earlier).lower() != str(value).lower():
                    raise UserError(
                        f"{where} gives the {what} as {earlier}, and {path} as {value}. "
                        "Correct or remove one."
                    )
        return Metadata(values)

    def get(self, what: str, default: Any = None) -> Any:
        return self.values[what][0] if what in self.values else default

    def check(self, what: str, actual: object, origin: str) -> None:
        """Refuses an `actual` value that the files contradict. `origin` says where it is from."""
        if actual is not None and self.get(what, actual) != actual:
            stated, path = self.values[what]
            raise UserError(f"{path} gives the {what} as {stated}, but {origin} {actual}.")

    def model_type(self, requested: str | None) -> str:
        """The type that the user names, or else the files', or else that of their architecture."""
        stated = self.get("model type")
        is_mislabelled = stated == "llama" and requested in _LABELLED_LLAMA
        if not is_mislabelled:
            self.check("model type", requested, "scales.model_type is")
        model_type = requested or stated or _type_served_as(self.get("architecture"))
        if not model_type:
            raise UserError(
                "No JSON file beside the weights gives the model type. Set scales.model_type."
            )
        return str(model_type)


def _type_served_as(architecture: str | None) -> str | None:
    """The model type of the declared family whose rank files name this architecture."""
    for family in built_in(Family):
        if family.rank_files and family.rank_files.served_as == architecture:
            return family.rank_files.model_type
    return None


def _statements(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each fact that one JSON file states, with its value."""
    # OmegaConf serves only to follow dotted paths. It gets just the sections that they start in,
    # with strings escaped so that it interpolates none.
    relevant = {}
    for paths in _KEYS.values():
        for path in paths:
            section = path.partition(".")[0]
            relevant[section] = content.get(section)
    layers = content.get("layers")
    relevant["layers"] = layers[:1] if isinstance(layers, list) else None
    tree = OmegaConf.create(escaped(relevant))
    for what, paths in _KEYS.items():
        for path in paths:
            value = OmegaConf.select(tree, path)
            if value is not None:
                yield what, value
    if isinstance(layers, list) and content.get("pipeline_parallel", 1) == 1:
        yield "number of layers", len(layers)


def rank_files(folder: Path, load_format: str) -> list[Path]:
    """The folder's weight files, in the order of their ranks."""
    files = _weight_files(folder, load_format)
    by_rank: dict[int, Path] = {}
    for path in files:
        match = re.search(r"rank[_-]?(\d+)", path.name, re.IGNORECASE)
        if not match and len(files) > 1:
            raise UserError(
                f"The name of {path} does not say its rank. Name the files rank0, rank1 and so on."
            )
        rank = int(match[1]) if match else 0
        if rank in by_rank:
            raise UserError(f"{by_rank[rank]} and {path} are the same rank. Remove one.")
        by_rank[rank] = path
    ranks = range(len(by_rank))
    for rank in ranks:
        if rank not in by_rank:
            last = by_rank[max(by_rank)]
            raise UserError(f"{folder} has {last.name}, but no file for rank {rank}. Restore it.")
    return [by_rank[rank] for rank in ranks]


def _weight_files(folder: Path, load_format: str) -> list[Path]:
    """The files of the first type that the folder has, without a trainer's state."""
    usable = []
    for path in listing(folder):
        if path.is_file() and not _TRAINING.match(path.name.lower()):
            usable.append(path)
    types = TYPES if load_format == "auto" else (load_format,)
    for extension in types:
        files = [path for path in usable if path.suffix.lower() == f".{extension}"]
        if files:
            return files
    raise UserError(
        f"{folder} has no weight file of type {listed(types)}. "
        "Check model.path and scales.load_format."
    )


def scales_by_rank(files: list[Path], metadata: Metadata, tp: int | None) -> list[list[float]]:
    """The scales of all layers, for each TP rank."""
    layout = _layout_of(files, metadata, tp)
    scales: list[list[float]] = [[] for _ in range(layout.tp)]
    layers = metadata.get("number of layers")
    for rank, path in zip(layout.ranks(), files, strict=True):
        by_layer = _scales_in(path)
        earlier_layers = len(scales[rank.tp])  # those of the pipeline stages before this one
        # A stage's layers may be numbered globally, or from 0.
        first = earlier_layers if min(by_layer) == earlier_layers else 0
        if rank.tp:  # it must have as many layers as the stage's first rank has
            count = len(scales[0]) - earlier_layers
        elif layers is None:
            count = max(by_layer) + 1 - first
        else:
            count = layers // layout.pp
            if rank.pp < layers % layout.pp:  # the first stages share the remainder
                count += 1
        _check_layers(path, by_layer, first, count)
        scales[rank.tp] += [by_layer[layer] for layer in sorted(by_layer)]
    return scales


def _layout_of(files: list[Path], metadata: Metadata, tp: int | None) -> Layout:
    """The TP and PP sizes, on which the user, the metadata and the number of files must agree."""
    metadata.check("TP size", tp, "scales.tp is")
    pp = metadata.get("PP size", 1)
    tp = tp or metadata.get("TP size") or max(1, len(files) // pp)
    layout = Layout(tp, pp)
    present = f"the files up to {files[-1]}"
    if layout.tp * layout.pp != len(files):
        raise UserError(
            f"tp {layout.tp} and pp {pp} need {layout.tp * pp} ranks, "
            f"but {present} are {len(files)}. Check them."
        )
    metadata.check("world size", len(files), f"{present} are")
    return layout


def _check_layers(path: Path, by_layer: Mapping[int, float], first: int, count: int) -> None:
    """Refuses a file unless it has the scales of exactly `count` layers, from `first` on."""
    for layer in range(first, first + min(count, _COUNT_LIMIT)):
        if layer not in by_layer:
            raise UserError(f"{path} has no KV scale for layer {layer}. Export the model again.")
    if len(by_layer) != count:
        raise UserError(
            f"{path} has KV scales for {len(by_layer)} layers, "
            f"where the other files say {count}. Check them."
        )


def _scales_in(path: Path) -> dict[int, float]:
    """One file's scale for each layer. Where K and V have one each, it is the larger."""
    parts: dict[tuple[int, str], float] = {}  # by layer, and by "k", "v" or "kv"
    for name, entry in open_weights(path).items():
        match = _SCALE.search(name)
        if not match:
            continue
        with reading(path, "Export the model again."):
            value = float(entry.read()) if math.prod(entry.shape) == 1 else math.nan
        if not 0 < value < math.inf:
            raise UserError(
                f"{name} in {path} is not one positive finite number. Export the model again."
            )
        layer = int(match[1])
        part = match[2]
        if (layer, part) in parts:
            raise UserError(f"{path} has two KV scales for layer {layer}. Export the model again.")
        parts[layer, part] = value
    if not parts:
        raise UserError(
            f"{path} has no KV-cache scales. "
            "Export it with a quantized KV cache, or use recipe=kv_scales."
        )
    scales: dict[int, float] = {}
    for (layer, _), value in parts.items():
        scales[layer] = max(value, scales.get(layer, 0.0))
    return scales
