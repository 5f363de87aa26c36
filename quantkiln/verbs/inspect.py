"""`quantkiln inspect`: what a checkpoint holds."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline.manifest import Manifest
from pipeline.tensorfile import dtype_name
from quantkiln.cli import as_path, parser_for
from quantkiln.showing.checkpoints import checkpoint_lines
from quantkiln.showing.scores import print_scores
from quantkiln.showing.terminal import print_json, print_table, say
from stages.formats.checkpoint import format_of, open_checkpoint, tensors_in
from stages.formats.format import Source
from stages.load import trusted_code
from stages.models.kv_scales import KV
from stages.models.manifests import find_manifest
from stages.models.model import encodings_of, model_of
from stages.models.sharding import SOURCE_SHARDING

_SHOWN_APART = ("tensors", "files", "metrics", "engines", "provenance")


def main(arguments: list[str]) -> None:
    parser = parser_for("inspect", opens_models=True)
    parser.add_argument("folder", type=as_path)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    options = parser.parse_args(arguments)
    manifest = find_manifest(options.folder)
    result: dict[str, Any] = {}
    if not manifest or "." in manifest.checkpoints:
        trusted = trusted_code(manifest) if options.trust else {}
        result = _checkpoint(Source.at(options.folder, **trusted), options.tensors)
    if manifest:
        result = manifest.checkpoints.get(".", {}) | result
        result["files"] = {name: file.size for name, file in manifest.files.items()}
        result["metrics"] = manifest.metrics
        result["failures"] = manifest.failures
        result["warnings"] = manifest.warnings
        result["commands"] = manifest.commands
    if options.json:
        print_json(result)
    else:
        _print(result, manifest)


def _print(result: dict[str, Any], manifest: Manifest | None) -> None:
    rows = []
    for key, value in result.items():
        if value and key not in _SHOWN_APART:
            rows += [(key.replace("_", " "), line) for line in _lines(value)]
    rows += [(name, size(count)) for name, count in result.get("files", {}).items()]
    print_table(["", ""], rows)
    if manifest:
        say(*checkpoint_lines(manifest.checkpoints, manifest.warnings))
    print_scores(result.get("metrics", {}))
    for file, tensors in result.get("tensors", {}).items():
        say("", file)
        print_table(["", ""], tensors.items())


def _lines(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [f"{key}: {item}" for key, item in value.items()]
    return value if isinstance(value, list) else [value]


def _checkpoint(source: Source, with_tensors: bool) -> dict[str, Any]:
    """Returns what the checkpoint's own files show."""
    store = open_checkpoint(source)
    model = model_of(store)
    weights = [path for path in model.files if path.suffix != ".json"]
    weight_bytes = sum(path.stat().st_size for path in weights)
    kv = KV.get(store)
    parallel = None
    if sharding := SOURCE_SHARDING.get(store):
        parallel = asdict(sharding.layout) | {"embedding": sharding.embedding}
    result = {
        "format": format_of(source).name,
        "family": model.model_type,
        "dtype": dtype_name(model.dtype),
        "layers": model.table.sizes.layers,
        "parameters": model.table.parameters,
        "bits_per_weight": round(8 * weight_bytes / model.table.parameters, 2),
        "quantized_layers": Counter(map(str, encodings_of(store).values())),
        "kv_cache": str(kv.grid) if kv else None,
        "parallel": parallel,
        "files": {path.name: path.stat().st_size for path in model.files},
    }
    if with_tensors:
        result["tensors"] = {path.name: _descriptions(path) for path in weights}
    return result


def _descriptions(file: Path) -> dict[str, str]:
    return {name: entry.describe() for name, entry in tensors_in(file).items()}
