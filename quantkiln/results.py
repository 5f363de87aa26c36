"""What a run and a plan give back, and how the command line and Jupyter show those."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import UserError
from pipeline.estimates import ASSUMED_GPU_RATE
from pipeline.manifest import Manifest
from quantkiln.showing.checkpoints import checkpoint_lines, experts_apart
from quantkiln.showing.html import html_notes, html_table
from quantkiln.showing.scores import header, meaning, score_rows, scores_in
from quantkiln.showing.terminal import duration
from stages.models.kv_size import KvSize

ASSUMED_RATE = (
    "There is no GPU here to probe, "
    f"so its part is taken at {ASSUMED_GPU_RATE / 1e12:.0f} TFLOP a second."
)


@dataclass(frozen=True)
class Result:
    """What a run has written and measured."""

    output: Path
    metrics: dict[str, Any]  # empty if the run was not scored
    warnings: list[str]
    manifest: Manifest = field(repr=False)
    is_fresh: bool  # false if the output already held this very result

    def _repr_html_(self) -> str:
        return _result_html(self)


class BoundMissed(UserError):
    """The output is whole and kept, but it missed a bound such as evaluate.max_kl."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return " ".join(self.result.manifest.failures)


@dataclass(frozen=True)
class Plan:
    """What a run would do. `quantkiln plan --json` prints these fields."""

    stages: list[dict[str, Any]]
    files: dict[str, dict[str, int]]  # the number of tensors in each file of them, and their bytes
    small_files: list[str]
    output: Path
    bytes: int
    work: list[str]  # the costly passes
    work_keys: dict[str, list[str]]  # plans with the same key for a pass share its result
    seconds: float  # by itself on this machine, with an empty cache, and without the download
    # The arithmetic for a GPU that is not here. Its time is then taken at a stated rate.
    gpu_operations: float
    peak_memory: int
    gpu_memory: int
    disk: int  # the most bytes that the run adds, with its download and its cache
    kv_bytes_per_token: int  # when it is served, in the layers that keep every token
    kv_bytes_in_windows: int  # and in all, in those with a sliding window
    kv_window: int  # once they hold this many tokens
    context: int  # the tokens that it is likely to be served with
    expert_bytes: int  # of a GGUF file, those that llama.cpp's --cpu-moe leaves in RAM
    # By folder: the format, the engines' answers and the provenance.
    checkpoints: dict[str, dict[str, Any]]
    warnings: list[str]
    config: dict[str, Any] | None  # the config.json that would be written

    def _repr_html_(self) -> str:
        return _plan_html(self)


def plan_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields the plan's main figures, each as a label and a text."""
    yield "Output", f"{size(plan.bytes)} in {plan.output}"
    yield "Costly work", ", ".join(plan.work) or "none"
    conditions = "with an empty cache and without the download"
    if plan.gpu_operations:
        yield "Arithmetic", f"{plan.gpu_operations / 1e12:,.0f} TFLOP on the GPU"
        yield "Time", f"about {duration(plan.seconds)}, {conditions}. {ASSUMED_RATE}"
    else:
        yield "Time", f"about {duration(plan.seconds)} on this machine, {conditions}"
    yield "Peak memory", f"about {size(plan.peak_memory)} of RAM"
    if plan.gpu_memory:
        yield "GPU memory", f"about {size(plan.gpu_memory)}"
    yield "Disk", f"at most {size(plan.disk)}, with the download and the cache"
    if plan.checkpoints:
        yield "To serve it", _memory_to_serve(plan)
    if plan.expert_bytes:
        yield "Experts", experts_apart(plan.expert_bytes, plan.bytes)


def _memory_to_serve(plan: Plan) -> str:
    cache = f"a KV cache of {size(plan.kv_bytes_per_token)} for each token"
    if plan.kv_bytes_in_windows:
        cache += f", and up to {size(plan.kv_bytes_in_windows)} in sliding windows"
    kv_size = KvSize(plan.kv_bytes_per_token, plan.kv_bytes_in_windows, plan.kv_window)
    total = plan.bytes + kv_size.at(plan.context)
    return f"the weights, and {cache}: {size(total)} with {plan.context:,} tokens"


def _plan_html(plan: Plan) -> str:
    notes = list(checkpoint_lines(plan.checkpoints, plan.warnings))
    notes += [f"Warning: {warning}" for warning in plan.warnings]
    return html_table((), plan_rows(plan)) + html_notes(notes)


def _result_html(result: Result) -> str:
    manifest = result.manifest
    total = sum(file.size for file in manifest.files.values())
    rows = [
        ("Output", f"{size(total)} in {result.output}"),
        ("Time", duration(manifest.seconds)),
        ("Peak memory", size(manifest.peak_memory)),
    ]
    text = html_table((), rows)
    for score in scores_in(result.metrics).values():
        text += html_table(header(score), score_rows(score))
        text += html_notes([meaning(score)])
    notes = list(checkpoint_lines(manifest.checkpoints, result.warnings))
    notes += [f"Warning: {warning}" for warning in result.warnings]
    notes += manifest.failures
    notes += [f"Next: {command}" for command in manifest.commands]
    return text + html_notes(notes)
