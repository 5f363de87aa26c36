"""A plan and a result for a reader, as the command line and Jupyter show them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.filesize import decimal as size

from pipeline.estimates import ASSUMED_GPU_RATE
from quantkiln.quality import header, meaning, score_rows, scores_in
from quantkiln.show import checkpoint_lines, duration, html_notes, html_table
from stages.models.kv_size import KvSize

if TYPE_CHECKING:
    from quantkiln.api import Plan, Result

ASSUMED_RATE = f"There is no GPU here to probe, so its part is taken at {ASSUMED_GPU_RATE / 1e12:.0f} TFLOP a second."


def plan_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "Output", f"{size(plan.bytes)} in {plan.output}"
    yield "Costly work", ", ".join(plan.work) or "none"
    conditions = "with an empty cache and without the download"
    if plan.gpu_operations:
        yield "Arithmetic", f"{plan.gpu_operations / 1e12:,.0f} TFLOP on the GPU"
        yield "Time", f"about {duration(plan.seconds)}, {conditions}. {ASSUMED_RATE}"
    else:
        yield "Time", f"about {duration(plan.seconds)} on this machine, {conditions}"
    yield "Peak memory", f"about {size(plan.peak_memory)} of RAM"
    yield from [("GPU memory", f"about {size(plan.gpu_memory)}")] if plan.gpu_memory else []
    yield "Disk", f"at most {size(plan.disk)}, with the download and the cache"
    if plan.checkpoints:
        windows = f", and up to {size(plan.kv_bytes_in_windows)} in sliding windows" if plan.kv_bytes_in_windows else ""
        total = plan.bytes + KvSize(plan.kv_bytes_per_token, plan.kv_bytes_in_windows, plan.kv_window).at(plan.context)
        cache = f"a KV cache of {size(plan.kv_bytes_per_token)} for each token{windows}"
        yield "To serve it", f"the weights, and {cache}: {size(total)} with {plan.context:,} tokens"
    if plan.expert_bytes:
        yield "Experts", experts_apart(plan.expert_bytes, plan.bytes)


def experts_apart(expert_bytes: int, total: int) -> str:
    rest = size(total - expert_bytes)
    return f"{size(expert_bytes)}, which llama.cpp's --cpu-moe leaves in RAM. The rest takes {rest}"


def plan_html(plan: Plan) -> str:
    notes = [*checkpoint_lines(plan.checkpoints, plan.warnings), *(f"Warning: {each}" for each in plan.warnings)]
    return html_table((), plan_rows(plan)) + html_notes(notes)


def result_html(result: Result) -> str:
    manifest = result.manifest
    total = sum(file.size for file in manifest.files.values())
    rows = [("Output", f"{size(total)} in {result.output}"), ("Time", duration(manifest.seconds))]
    text = html_table((), [*rows, ("Peak memory", size(manifest.peak_memory))])
    for score in scores_in(result.metrics).values():
        text += html_table(header(score), score_rows(score)) + html_notes([meaning(score)])
    notes = [
        *checkpoint_lines(manifest.checkpoints, result.warnings),
        *(f"Warning: {each}" for each in result.warnings),
    ]
    return text + html_notes([*notes, *manifest.failures, *(f"Next: {each}" for each in manifest.commands)])
