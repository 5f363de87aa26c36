"""Finished runs as figures, and which of them no other beats by more than noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, reading
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from quantkiln.asking.kept import Summary, summary_of
from quantkiln.compose.keys import settings_of
from quantkiln.showing.terminal import names_of
from stages.data.shipped import MIXED
from stages.engines import ENGINES
from stages.models.manifests import manifest_folder, read_manifest, recorded
from stages.passes.scores import Score, standard_error
from stages.sources.companions import is_imatrix

Run = dict[str, Any]
CLEAR = 2  # standard errors
SAME_SIZE = 1e-3  # headers alone differ by as much


def compared(folders: Sequence[Path], baseline: int | None = None) -> list[Run]:
    manifests = [read_manifest(folder) for folder in folders]
    settings = [_with_short_classes(settings_of(manifest.config)) for manifest in manifests]
    scored = {
        str(each.metrics["text"]): at
        for at, each in zip(folders, manifests, strict=True)
        if "text" in each.metrics
    }
    # Models cut the shipped text into other tokens. They are listed together, and each is ranked among its own.
    asked = {
        tuple(str(each.get(f"evaluate.{key}") or MIXED) for key in ("path", "samples", "seq_len"))
        for each in settings
    }
    if len(scored) > 1 and (len(asked) > 1 or asked.pop()[0] != MIXED):
        first, second, *_ = scored.values()
        raise UserError(
            f"{first} and {second} were scored on different text, so they cannot be ranked. Evaluate them alike."
        )
    applied = list(map(_applied, settings, manifests))
    differing = _differing_keys(applied)
    runs = []
    for folder, name, manifest, run_settings in zip(
        folders, names_of(folders), manifests, applied, strict=True
    ):
        summary = summary_of(manifest_folder(folder), manifest)
        with reading(folder / NAME, "Restore it, or run the recipe again."):
            shown = {key: run_settings[key] for key in differing if key in run_settings}
            runs.append({"name": name, "settings": shown, **figures(manifest), **_answers(summary)})
    ranked = [run for run in runs if _can_be_ranked(run)]
    for run in runs:
        run["best"] = _can_be_ranked(run) and not any(_beats(other, run) for other in ranked)
        run |= {} if baseline is None else _differences(run, runs[baseline])
    return runs


def _applied(settings: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Without the settings that had no part in the run's result."""
    idle = ["output", "overwrite", "workers", "cache.", "memory."]
    if not manifest.metrics:
        idle.append("evaluate.")
    is_calibrated = any(recorded(facts).texts for facts in manifest.checkpoints.values())
    if not (is_calibrated or any(map(is_imatrix, manifest.files))):
        idle.append("data.")
    if settings.get("quant.effort") == "round":
        idle.append("quant.damping")
    if settings.get("quant.imatrix"):
        idle += ["quant.effort", "quant.damping"]
    if not manifest.checkpoints:
        idle += ["export.", "parallel."]
    return {key: value for key, value in settings.items() if not key.startswith(tuple(idle))}


def _differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those that differ among the runs that have them. A user's own stage differs by being there."""
    values = defaultdict(list)
    for run_settings in settings:
        for key, value in run_settings.items():
            values[key].append(value)
    differing = []
    for key, given in values.items():
        is_added_stage = (
            key.startswith("stages.") and key.count(".") == 1 and len(given) < len(settings)
        )
        if is_added_stage or any(value != given[0] for value in given):
            differing.append(key)
    return differing


def _answers(summary: Summary | None) -> Run:
    """What `quantkiln ask` has counted."""
    if not summary:
        return {"asked": None, "ended": None, "looped": None, "right": None}
    return {"asked": summary, **{name: share.value for name, share in summary.tally.shares.items()}}


def _can_be_ranked(run: Run) -> bool:
    return bool(run["bytes"]) and run["kl"] is not None and not run["failed"]


def _with_short_classes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A group's class stands under the group's own key, as in export=GgufFile."""
    return {
        key.removesuffix("._target_"): str(value).removeprefix("stages.")
        if key.endswith("._target_")
        else value
        for key, value in settings.items()
    }


def figures(manifest: Manifest) -> Run:
    metrics, checkpoints = manifest.metrics, manifest.checkpoints.values()
    # A run that writes no checkpoint has scored the one that it loaded.
    weights = (
        name for name in manifest.files if name.endswith(TENSOR_FILES) and not is_imatrix(name)
    )
    count = sum(manifest.files[name].size for name in weights) or metrics.get("bytes")
    parameters = sum(facts["parameters"] for facts in checkpoints) or metrics.get("parameters")
    kinds = {kind: _scores(each) for kind, each in metrics.get("kinds", {}).items()}
    return {
        "bytes": count,
        "bits_per_weight": 8 * count / parameters if count and parameters else None,
        **_scores(metrics),
        "kl_error": standard_error([each["windows"] for each in kinds.values()]),
        "kinds": kinds,
        **{key: metrics.get(key) for key in ("text", "text_names", "tokens", "reference")},
        "format": next((facts["format"] for facts in checkpoints), None),
        "resumed": bool(manifest.reused),
        "failed": bool(manifest.failures),
        "seconds": manifest.seconds,
        "peak_memory": manifest.peak_memory,
        "layer_error": [float(error) for error in metrics.get("layer_error", [])],
    }


def _scores(metrics: Mapping[str, Any]) -> Run:
    windows = [(int(tokens), float(kl)) for tokens, kl in metrics.get("windows", [])]
    keys = ("kl", "kl_p99", "kl_p999", "perplexity", "reference_perplexity", "top1")
    found: Run = {key: None if metrics.get(key) is None else float(metrics[key]) for key in keys}
    return found | {"kl_error": standard_error([windows]), "windows": windows}


def _paired_error(run: Run, other: Run) -> float | None:
    """Of the difference. A hard window is hard for both, so it is smaller than either's own."""
    kinds = zip(run["kinds"].values(), other["kinds"].values(), strict=False)
    pairs = (zip(own["windows"], theirs["windows"], strict=False) for own, theirs in kinds)
    return standard_error(
        [[(tokens, kl - other_kl) for (tokens, kl), (_, other_kl) in each] for each in pairs]
    )


def score_of(run: Run) -> Score | None:
    return Score.of(run) if run["kinds"] else None


def are_scored_alike(run: Run, other: Run) -> bool:
    own, others = score_of(run), score_of(other)
    return bool(own and others and own.compares_with(others))


def are_rivals(run: Run, other: Run) -> bool:
    """Scored on the same tokens against the same model, and for a common engine."""
    formats = {run["format"], other["format"]}
    # A run that only scores does not say its format.
    is_for_one = None in formats or any(
        formats <= set(engine.formats) for engine in ENGINES.values()
    )
    return are_scored_alike(run, other) and is_for_one


def _beats(run: Run, other: Run) -> bool:
    if run["bytes"] > other["bytes"] * (1 + 2 * SAME_SIZE) or not are_rivals(run, other):
        return False
    noise = CLEAR * (_paired_error(run, other) or 0)
    if math.isclose(run["bytes"], other["bytes"], rel_tol=SAME_SIZE):
        return bool(other["kl"] - run["kl"] > noise)
    return bool(run["bytes"] < other["bytes"] and run["kl"] <= other["kl"] + noise)


def _differences(run: Run, baseline: Run) -> Run:
    changes = {
        key: None if None in (run[key], baseline[key]) else run[key] - baseline[key]
        for key in ("bytes", "kl")
    }
    is_comparable = are_scored_alike(run, baseline)
    error = _paired_error(run, baseline) if is_comparable else None
    return {
        "baseline": run is baseline,
        "bytes_change": changes["bytes"],
        "kl_change": changes["kl"] if is_comparable else None,
        "kl_change_error": error,
        "within_noise": None if error is None else abs(run["kl"] - baseline["kl"]) <= CLEAR * error,
    }
