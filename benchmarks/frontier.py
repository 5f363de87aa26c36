"""The plot of KL against size, from the points that the tables' parts have left."""

from collections import defaultdict
from pathlib import Path

OURS = "recipe="


def keep_point(work: Path, series: str, size: float, kl: float) -> None:
    with (work / "points.tsv").open("a") as file:
        print(series, size, kl, sep="\t", file=file)


def draw(work: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    series = defaultdict(dict)
    for name, size, kl in (line.split("\t") for line in (work / "points.tsv").read_text().splitlines()):
        series[name][round(float(size) / 1e6, 1)] = float(kl)
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes = figure.subplots()
    for name, points in sorted(series.items(), key=lambda item: item[0].startswith(OURS)):
        is_ours = name.startswith(OURS)
        sizes, kls = zip(*sorted(points.items()), strict=True)
        axes.plot(sizes, kls, marker="o" if is_ours else "X", label=name)
    axes.set(
        title="SmolLM2-135M-Instruct", xlabel="size (MB)", ylabel="KL divergence, mean of four kinds", yscale="log"
    )
    axes.set_yticks([0.01, 0.02, 0.05, 0.1, 0.2], ["0.01", "0.02", "0.05", "0.1", "0.2"])
    axes.minorticks_off()
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(picture, dpi=110)
