"""`quantkiln compare`"""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, reading, size
from pipeline.files import write_atomically
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from quantkiln.compose.keys import settings_of
from quantkiln.show import cell, parser_for, print_json, print_table, say

FIGURES = {
    "bytes": ("size", size),
    "bits_per_weight": ("bits/weight", "{:.2f}".format),
    "kl": ("KL", "{:.4g}".format),
    "perplexity": ("perplexity", "{:.5g}".format),
    "seconds": ("time", "{:.1f} s".format),
    "peak_memory": ("memory", size),
}


def main(arguments: list[str]) -> None:
    parser = parser_for("compare")
    parser.add_argument(
        "folders", nargs="+", type=lambda text: Path(text).expanduser(), help="outputs, or a sweep's folder"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page with plots")
    options = parser.parse_args(arguments)
    runs = compared([run for folder in options.folders for run in _runs_in(folder)])
    keys = list(runs[0]["settings"])
    header = ["run", *keys, *(title for title, _ in FIGURES.values()), "best"]
    rows = [
        [
            run["name"],
            *(cell(value) for value in run["settings"].values()),
            *("" if run[key] is None else show(run[key]) for key, (_, show) in FIGURES.items()),  # type: ignore[operator]
            "*" * run["best"] + " (failed its bound)" * run["failed"],
        ]
        for run in runs
    ]
    if options.html:
        from quantkiln.page import page

        if options.html.exists() and options.html.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"{options.html} exists, and is no page. Give --html a name that ends in .html.")
        write_atomically(options.html, page(header, rows, runs).encode())
    if options.json:
        print_json(runs)
    elif options.csv:
        plain = [[run["name"], *run["settings"].values(), *(run[key] for key in FIGURES), run["best"]] for run in runs]
        csv.writer(sys.stdout).writerows(
            [_inert(value) for value in row] for row in [["run", *keys, *FIGURES, "best"], *plain]
        )
    else:
        print_table(header, rows)
        if any(run["best"] for run in runs):
            say("* No other run beats it on both size and KL.")


def _runs_in(folder: Path) -> list[Path]:
    inner = [] if (folder / NAME).exists() else sorted(path.parent for path in folder.glob(f"[!.]*/{NAME}"))
    return inner or [folder]


def compared(folders: Sequence[Path]) -> list[dict[str, Any]]:
    manifests = [Manifest.read(folder) for folder in folders]
    scored = {
        str(each.metrics["text"]): folder
        for folder, each in zip(folders, manifests, strict=True)
        if "text" in each.metrics
    }
    if len(scored) > 1:
        first, second, *_ = scored.values()
        raise UserError(
            f"{first} and {second} were scored on different text, so they cannot be ranked. Evaluate them alike."
        )
    settings = [settings_of(manifest.config) for manifest in manifests]
    keys = [
        key for key in dict.fromkeys(key for each in settings for key in each) if key not in ("output", "overwrite")
    ]
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    unique = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = []
    for folder, manifest, own in zip(folders, manifests, settings, strict=True):
        with reading(folder / NAME, "Restore it, or run the recipe again."):
            name = folder.resolve().name if unique else str(folder)
            runs.append({"name": name, "settings": {key: own.get(key) for key in differing}, **_figures(manifest)})
    ranked = [(run["bytes"], run["kl"]) for run in runs if run["bytes"] and run["kl"] is not None]
    for run in runs:
        own_point = (run["bytes"], run["kl"])
        run["best"] = own_point in ranked and not any(
            p != own_point and p[0] <= own_point[0] and p[1] <= own_point[1] for p in ranked
        )
    return runs


def _figures(manifest: Manifest) -> dict[str, Any]:
    source, metrics = manifest.notes.get("source", {}), manifest.metrics
    written = sum(file.size for name, file in manifest.files.items() if name.endswith(TENSOR_FILES))
    # A run that writes no checkpoint has scored the one that it loaded, unless it quantized that in memory.
    count = written or (None if manifest.config.get("quant") else source.get("bytes") and int(source["bytes"]))
    return {
        "bytes": count,
        "bits_per_weight": 8 * count / source["parameters"] if count and source else None,
        **{key: float(metrics[key]) if key in metrics else None for key in ("kl", "perplexity", "top1")},
        "failed": bool(manifest.failures),
        "seconds": manifest.seconds,
        "peak_memory": manifest.peak_memory,
        "layer_error": [float(error) for error in metrics.get("layer_error", [])],
    }


def _inert(value: object) -> str:
    """A spreadsheet would run text that begins like a formula."""
    text = "" if value is None else cell(value)
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text
