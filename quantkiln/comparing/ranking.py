"""Finished runs as figures, and which of them no other beats by more than noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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

Run = dict[str, Any]  # a run's figures, as `compare --json` prints them
CLEAR = 2  # a difference of more standard errors than this is no noise
SAME_SIZE = 1e-3  # sizes within this share count as the same, as headers alone differ by as much


def compared(folders: Sequence[Path], baseline: int | None = None) -> list[Run]:
    """Returns each output's figures, with the settings that differ and whether it is unbeaten.

    With `baseline`, which is an index into `folders`, each also gets its differences from that one.
    """
    manifests = [read_manifest(folder) for folder in folders]
    settings = [_with_short_classes(settings_of(manifest.config)) for manifest in manifests]
    _refuse_different_texts(folders, manifests, settings)
    applied = list(map(_applied, settings, manifests))
    differing = _differing_keys(applied)
    names = names_of(folders)
    runs = []
    for folder, name, manifest, run_settings in zip(
        folders, names, manifests, applied, strict=True
    ):
        summary = summary_of(manifest_folder(folder), manifest)
        with reading(folder / NAME, "Restore it, or run the recipe again."):
            shown = {key: run_settings[key] for key in differing if key in run_settings}
            runs.append({"name": name, "settings": shown, **figures(manifest), **_answers(summary)})
    ranked = [run for run in runs if _can_be_ranked(run)]
    for run in runs:
        run["best"] = _can_be_ranked(run) and not any(_beats(other, run) for other in ranked)
        if baseline is not None:
            run |= _differences(run, runs[baseline])
    return runs


def _refuse_different_texts(
    folders: Sequence[Path], manifests: Sequence[Manifest], settings: Sequence[Mapping[str, Any]]
) -> None:
    """Refuses runs that were scored on different tokens, unless all took the shipped text alike.

    Each model cuts that text into tokens of its own. Such runs are listed together, and each is
    ranked among those of its model.
    """
    folder_by_text = {}
    for folder, manifest in zip(folders, manifests, strict=True):
        if "text" in manifest.metrics:
            folder_by_text[str(manifest.metrics["text"])] = folder
    if len(folder_by_text) <= 1:
        return
    requests = {_text_asked_for(run_settings) for run_settings in settings}
    paths = {path for path, *_ in requests}
    if len(requests) > 1 or paths != {MIXED}:
        first, second, *_ = folder_by_text.values()
        raise UserError(
            f"{first} and {second} were scored on different text, so they cannot be ranked. "
            "Evaluate them alike."
        )


def _text_asked_for(settings: Mapping[str, Any]) -> tuple[str, ...]:
    keys = ("evaluate.path", "evaluate.samples", "evaluate.seq_len")
    return tuple(str(settings.get(key) or MIXED) for key in keys)


def _applied(settings: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Returns the settings without those that had no part in the run's result."""
    idle = ["output", "overwrite", "workers", "cache.", "memory."]
    if not manifest.metrics:
        idle.append("evaluate.")
    is_calibrated = any(recorded(facts).texts for facts in manifest.checkpoints.values())
    has_only_side_files = manifest.files and not manifest.checkpoints  # such as statistics
    if not (is_calibrated or has_only_side_files or any(map(is_imatrix, manifest.files))):
        idle.append("data.")
    if settings.get("quant.effort") == "round":
        idle.append("quant.damping")
    if settings.get("quant.imatrix"):
        idle += ["quant.effort", "quant.damping"]
    if not manifest.files:
        idle += ["export.", "parallel."]
    return {key: value for key, value in settings.items() if not key.startswith(tuple(idle))}


def _differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lists the keys whose values differ among the runs that have them.

    A user's own stage differs by being there.
    """
    values = defaultdict(list)
    for run_settings in settings:
        for key, value in run_settings.items():
            values[key].append(value)
    differing = []
    for key, key_values in values.items():
        is_stage = key.startswith("stages.") and key.count(".") == 1
        is_added_stage = is_stage and len(key_values) < len(settings)
        if is_added_stage or any(value != key_values[0] for value in key_values):
            differing.append(key)
    return differing


def _answers(summary: Summary | None) -> Run:
    """Returns the figures that `quantkiln ask` has counted."""
    if not summary:
        return {"asked": None, "ended": None, "looped": None, "right": None}
    shares = {name: share.value for name, share in summary.tally.shares.items()}
    return {"asked": summary, **shares}


def _can_be_ranked(run: Run) -> bool:
    return bool(run["bytes"]) and run["kl"] is not None and not run["failed"]


def _with_short_classes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Puts each group's class under the group's own key, as in export=GgufFile."""
    shortened = {}
    for key, value in settings.items():
        if key.endswith("._target_"):
            shortened[key.removesuffix("._target_")] = str(value).removeprefix("stages.")
        else:
            shortened[key] = value
    return shortened


def figures(manifest: Manifest) -> Run:
    """Returns a run's size, scores and costs. Those that it does not have are None."""
    metrics = manifest.metrics
    checkpoints = manifest.checkpoints.values()
    written_bytes = 0
    for name, file in manifest.files.items():
        if name.endswith(TENSOR_FILES) and not is_imatrix(name):
            written_bytes += file.size
    # A run that writes no checkpoint has scored the one that it loaded.
    byte_count = written_bytes or metrics.get("bytes")
    parameters = sum(facts["parameters"] for facts in checkpoints) or metrics.get("parameters")
    bits_per_weight = None
    if byte_count and parameters:
        bits_per_weight = 8 * byte_count / parameters
    kinds = {kind: _scores(scores) for kind, scores in metrics.get("kinds", {}).items()}
    return {
        "bytes": byte_count,
        "bits_per_weight": bits_per_weight,
        **_scores(metrics),
        "kl_error": standard_error([scores["windows"] for scores in kinds.values()]),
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
    scores: Run = {}
    for key in ("kl", "kl_p99", "kl_p999", "perplexity", "reference_perplexity", "top1"):
        value = metrics.get(key)
        scores[key] = None if value is None else float(value)
    return scores | {"kl_error": standard_error([windows]), "windows": windows}


def _paired_error(run: Run, other: Run) -> float | None:
    """Returns the standard error of the difference between two runs' KLs, window by window.

    A hard window is hard for both, so this is smaller than either's own error.
    """
    differences_by_kind = []
    for kind, other_kind in zip(run["kinds"].values(), other["kinds"].values(), strict=False):
        pairs = zip(kind["windows"], other_kind["windows"], strict=False)
        differences = [(tokens, kl - other_kl) for (tokens, kl), (_, other_kl) in pairs]
        differences_by_kind.append(differences)
    return standard_error(differences_by_kind)


def kinds_in(runs: Iterable[Run]) -> list[str]:
    """Lists the kinds of text that any of the runs was scored on."""
    kinds = []
    for run in runs:
        kinds += run["kinds"]
    return list(dict.fromkeys(kinds))


def score_of(run: Run) -> Score | None:
    return Score.of(run) if run["kinds"] else None


def are_scored_alike(run: Run, other: Run) -> bool:
    """Says whether both were scored on the same tokens, against the same model."""
    score = score_of(run)
    other_score = score_of(other)
    return bool(score and other_score and score.compares_with(other_score))


def are_rivals(run: Run, other: Run) -> bool:
    """Says whether both were scored alike, and are for a common engine."""
    formats = {run["format"], other["format"]}
    has_unknown_format = None in formats  # a run that only scores does not say its format
    share_an_engine = any(formats <= set(engine.formats) for engine in ENGINES.values())
    return are_scored_alike(run, other) and (has_unknown_format or share_an_engine)


def _beats(run: Run, other: Run) -> bool:
    """Says whether `run` is clearly better at the same size, or smaller and not clearly worse."""
    if run["bytes"] > other["bytes"] * (1 + 2 * SAME_SIZE) or not are_rivals(run, other):
        return False
    noise = CLEAR * (_paired_error(run, other) or 0)
    if math.isclose(run["bytes"], other["bytes"], rel_tol=SAME_SIZE):
        return bool(other["kl"] - run["kl"] > noise)
    return bool(run["bytes"] < other["bytes"] and run["kl"] <= other["kl"] + noise)


def _differences(run: Run, baseline: Run) -> Run:
    def change_in(key: str) -> Any:
        if run[key] is None or baseline[key] is None:
            return None
        return run[key] - baseline[key]

    kl_change = None
    error = None
    if are_scored_alike(run, baseline):
        kl_change = change_in("kl")
        error = _paired_error(run, baseline)
    within_noise = None
    if error is not None:
        within_noise = abs(run["kl"] - baseline["kl"]) <= CLEAR * error
    return {
        "baseline": run is baseline,
        "bytes_change": change_in("bytes"),
        "kl_change": kl_change,
        "kl_change_error": error,
        "within_noise": within_noise,
    }
