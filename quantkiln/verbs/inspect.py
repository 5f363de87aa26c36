"""`quantkiln inspect`"""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal as size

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


def main(arguments: list[str]) -> None:
    parser = parser_for("inspect", opens_models=True)
    parser.add_argument("folder", type=as_path)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    options = parser.parse_args(arguments)
    manifest = find_manifest(options.folder)
    result: dict[str, Any] = {}
    if not manifest or "." in manifest.checkpoints:
        result = _checkpoint(
            Source.at(options.folder, **(trusted_code(manifest) if options.trust else {})),
            options.tensors,
        )
    if manifest:
        sizes = {name: file.size for name, file in manifest.files.items()}
        result = manifest.checkpoints.get(".", {}) | result | {"files": sizes}
        result |= {
            key: getattr(manifest, key) for key in ("metrics", "failures", "warnings", "commands")
        }
    if options.json:
        print_json(result)
        return
    tensors, files = result.pop("tensors", {}), result.pop("files", {})
    metrics, result = result.pop("metrics", {}), result | {"engines": None, "provenance": None}
    rows = [
        (key.replace("_", " "), item)
        for key, value in result.items()
        if value
        for item in _lines(value)
    ]
    print_table(["", ""], [*rows, *((name, size(count)) for name, count in files.items())])
    say(*checkpoint_lines(manifest.checkpoints, manifest.warnings) if manifest else ())
    print_scores(metrics)
    for file, each in tensors.items():
        say("", file)
        print_table(["", ""], each.items())


def _lines(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [f"{key}: {item}" for key, item in value.items()]
    return value if isinstance(value, list) else [value]


def _checkpoint(source: Source, with_tensors: bool) -> dict[str, Any]:
    store = open_checkpoint(source)
    model, files, sharding = model_of(store), model_of(store).files, SOURCE_SHARDING.get(store)
    weights = [path for path in files if path.suffix != ".json"]
    result = {
        "format": format_of(source).name,
        "family": model.model_type,
        "dtype": dtype_name(model.dtype),
        "layers": model.table.sizes.layers,
        "parameters": model.table.parameters,
        "bits_per_weight": round(
            8 * sum(path.stat().st_size for path in weights) / model.table.parameters, 2
        ),
        "quantized_layers": Counter(map(str, encodings_of(store).values())),
        "kv_cache": (kv := KV.get(store)) and str(kv.grid),
        "parallel": sharding and asdict(sharding.layout) | {"embedding": sharding.embedding},
        "files": {path.name: path.stat().st_size for path in files},
    }
    if with_tensors:
        result["tensors"] = {
            path.name: {name: entry.describe() for name, entry in tensors_in(path).items()}
            for path in weights
        }
    return result
