"""The self-contained page of `quantkiln compare --html`, and its plots."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from quantkiln.showing.html import html_notes, html_page, html_table

Table = tuple[Sequence[str], Sequence[Sequence[str]]]  # its header and its rows


def page(tables: Sequence[Table], notes: Sequence[str], runs: Sequence[dict[str, Any]]) -> str:
    """Returns the page's HTML. The first table has a row for each run, and gets their numbers."""
    header, rows = tables[0]
    numbered_rows = [[str(number), *cells] for number, cells in enumerate(rows, 1)]
    body = html_table(["#", *header], numbered_rows)
    for header, rows in tables[1:]:
        body += html_table(header, rows)
    body += html_notes(notes)
    if any(run["kl"] is not None for run in runs):
        body += _as_svg(plots(runs))
    else:
        body += "<p>No run was evaluated, so there is nothing to plot. "
        body += "Set evaluate.enabled=true.</p>"
    return html_page("Runs compared", body)


def _as_svg(figure: Figure) -> str:
    """Returns the <svg> element alone, without an XML prologue or metadata."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=no_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def plots(runs: Sequence[dict[str, Any]]) -> Figure:
    """Plots size against KL, and the error by layer.

    Runs are labelled by their number in the table, so none of a user's text enters the picture.
    """
    figure = Figure(figsize=(11, 4), layout="constrained")
    frontier_axes, layer_axes = figure.subplots(1, 2)
    draw_frontier(frontier_axes, {str(number): run for number, run in enumerate(runs, 1)})
    for index, run in enumerate(runs):
        if run["layer_error"]:
            layer_axes.plot(run["layer_error"], color=f"C{index % 10}", label=str(index + 1))
    layer_axes.set(
        title="Error by layer", xlabel="layer", ylabel="relative error of the hidden state"
    )
    layer_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    layer_axes.legend(title="run", ncols=1 + len(runs) // 7)
    return figure


def draw_frontier(axes: Axes, runs: Mapping[str, dict[str, Any]]) -> None:
    """Draws each run's size against its KL, under its label. A run that another beats is hollow."""
    front = sorted((run["bytes"] / 1e6, run["kl"]) for run in runs.values() if run["best"])
    front_sizes = [size for size, _ in front]
    front_kls = [kl for _, kl in front]
    axes.plot(front_sizes, front_kls, color="0.7", linestyle="--", zorder=0)
    for index, (label, run) in enumerate(runs.items()):
        if run["bytes"] and run["kl"] is not None:
            point = (run["bytes"] / 1e6, run["kl"])
            colour = f"C{index % 10}"
            filling = colour if run["best"] else "white"
            axes.scatter(*point, s=70, edgecolor=colour, facecolor=filling)
            axes.errorbar(*point, yerr=run["kl_error"], color=colour, zorder=0)
            axes.annotate(label, point, xytext=(7, 3), textcoords="offset points", parse_math=False)
    if all(run["kl"] is None or run["kl"] > 0 for run in runs.values()):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_Decimals(minor_thresholds=(2, 0.5)))
    axes.margins(0.12)
    axes.set(title="Size against KL", xlabel="size (MB)", ylabel="KL divergence from the source")


class _Decimals(LogFormatter):
    """Labels the ticks that matplotlib would label, but as plain decimals."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        is_labelled = bool(super().__call__(x, pos))
        return f"{x:g}" if is_labelled else ""
