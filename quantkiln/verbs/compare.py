"""`quantkiln compare`: finished runs side by side."""

from __future__ import annotations

import csv
import shlex
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product
from pathlib import Path
from textwrap import fill
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import UserError, choices, listed
from pipeline.files import write_atomically
from pipeline.manifest import NAME
from quantkiln.asking import tally
from quantkiln.asking.kept import how_asked
from quantkiln.cli import as_path, parser_for
from quantkiln.comparing.ranking import Run, are_rivals, compared, kinds_in, score_of
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import typed
from quantkiln.showing.html import refuse_other_than_page
from quantkiln.showing.markdown import markdown, markdown_table
from quantkiln.showing.scores import header as score_header
from quantkiln.showing.scores import meaning, score_rows, with_error
from quantkiln.showing.terminal import cell, print_json, print_table, say, size_change
from stages.models.manifests import manifest_folder, outputs_in, read_manifest
from stages.passes.scores import Score
from stages.sources.companions import WHOLE_MODELS, matches
from stages.sources.hub import with_its_folder

WIDTH = 100
RESUMED = "+"  # marks the time of a run that found part of its work in the cache
_OF_A_SCORE = (
    "evaluate.reference",
    "evaluate.adapter",
    "evaluate.path",
    "evaluate.samples",
    "evaluate.seq_len",
    "evaluate.column",
    "evaluate.separator",
)
_CSV_FIGURES = (
    "bytes",
    "bits_per_weight",
    "kl",
    "perplexity",
    "seconds",
    "peak_memory",
    "best",
    "kl_error",
    "kl_p99",
    "top1",
    "failed",
    "kl_p999",
    "resumed",
)
_CSV_OF_ANSWERS = ("ended", "looped", "right")
_CSV_OF_KINDS = ("kl", "kl_error", "kl_p999", "top1")
_CSV_CHANGES = ("bytes_change", "kl_change", "kl_change_error")

Column = Callable[[Run], str]  # gives a run's cell
Table = tuple[list[str], list[list[str]]]  # its header and its rows


def _figure(key: str, show: Callable[[Any], str]) -> Column:
    """Makes the column of one figure. It is empty for a run that lacks the figure."""
    return lambda run: "" if run[key] is None else show(run[key])


def _kl_cell(run: Run) -> str:
    if run["kl"] is None:
        return ""
    return with_error(run["kl"], run["kl_error"], "{:.4g}")


def _time_cell(run: Run) -> str:
    mark = RESUMED if run["resumed"] else ""
    return f"{run['seconds']:.1f} s{mark}"


def _best_cell(run: Run) -> str:
    if run["failed"]:
        return "failed its bound"
    return "*" if run["best"] else ""


def _size_change_cell(run: Run) -> str:
    if run["baseline"] or run["bytes_change"] is None:
        return ""
    return size_change(run["bytes_change"])


def _kl_change_cell(run: Run) -> str:
    if run["baseline"]:
        return "baseline"
    text = ""
    if run["kl_change"] is not None:
        text = with_error(run["kl_change"], run["kl_change_error"], "{:+.3g}")
    if run["within_noise"]:
        text += " (noise)"
    return text


def _setting_cell(key: str, run: Run) -> str:
    """Shows a setting's value, or nothing if the setting did not apply to the run."""
    return cell(run["settings"].get(key, ""))


def _all_settings_cell(run: Run) -> str:
    return " ".join(f"{key}={cell(value)}" for key, value in run["settings"].items())


_COLUMNS: dict[str, Column] = {
    "size": _figure("bytes", size),
    "bits/weight": _figure("bits_per_weight", "{:.2f}".format),
    "KL": _kl_cell,
    "KL 99.9%": _figure("kl_p999", "{:.3g}".format),
    "top-1": _figure("top1", "{:.1%}".format),
    "perplexity": _figure("perplexity", "{:.5g}".format),
    "time": _time_cell,
    "memory": _figure("peak_memory", size),
}
_NARROW_COLUMNS = ("size", "bits/weight", "KL", "time", "memory")
_BEST: dict[str, Column] = {"best": _best_cell}
_CHANGES: dict[str, Column] = {"size change": _size_change_cell, "KL change": _kl_change_cell}


def main(arguments: list[str]) -> None:
    options = _parsed(arguments)
    folders: list[Path] = []
    for folder in options.folders:
        folders += outputs_in(with_its_folder(folder))
    _refuse_unscored_models(folders)
    baseline = None
    if options.baseline:
        folders, baseline = _with_baseline(folders, options.baseline)
    runs = compared(folders, baseline)

    changes = _CHANGES if options.baseline else {}
    tables = _wide_tables(runs, changes)
    notes = [f"{name}: {meaning(score)}" for name, score in _scores(runs).items()]
    notes += _legend(runs)
    if options.html:
        from quantkiln.comparing.page import page

        refuse_other_than_page(options.html)
        write_atomically(options.html, page(tables, notes, runs).encode())
    if options.json:
        print_json(runs)
    elif options.csv:
        _print_csv(runs, with_changes=bool(options.baseline))
    elif options.markdown:
        blocks = [markdown_table(header, rows) for header, rows in tables]
        blocks += [markdown(note) for note in notes]
        say("\n\n".join(blocks))
    else:
        _print_narrow(runs, changes, notes)


def _parsed(arguments: list[str]) -> Namespace:
    parser = parser_for("compare")
    parser.add_argument("folders", nargs="+", type=as_path, help="outputs, or a sweep's folder")
    parser.add_argument(
        "--baseline", metavar="RUN", help="show differences from this output, or run of the table"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")
    parser.add_argument(
        "--html", metavar="FILE", type=Path, help="also write one self-contained page with plots"
    )
    return parser.parse_args(arguments)


def _refuse_unscored_models(places: Sequence[Path]) -> None:
    """Refuses another tool's checkpoint, which has no figures yet, and says how to score it."""
    ours = [place for place in places if (manifest_folder(place) / NAME).exists()]
    for place in places:
        if place in ours:
            continue
        if matches(place.name.lower(), WHOLE_MODELS) or (place / "config.json").exists():
            keys = flattened(read_manifest(ours[0]).config) if ours else {}
            output = f"{place.name.removesuffix('.gguf')}-scored"
            raise UserError(
                f"{place} is no output of quantkiln. Score it, and compare {output} in its place: "
                f"{_scoring_command(place, keys, output)}"
            )


def _scoring_command(model: Path, keys: Mapping[str, Any], output: str) -> str:
    """Returns a command that scores the model in the way of the run that had these keys."""
    settings = {key: keys.get(key) for key in _OF_A_SCORE}
    if not settings["evaluate.reference"]:
        settings["evaluate.reference"] = keys.get("model.path") or "SOURCE"
        settings["evaluate.adapter"] = keys.get("model.adapter")
    words = ["run", "recipe=evaluate", f"model.path={model}"]
    for key, value in settings.items():
        if value:
            text = typed(value) if isinstance(value, list) else value
            words.append(f"{key}={text}")
    return shlex.join([*words, f"output={output}"])


def _keys_of(runs: Sequence[Run]) -> list[str]:
    """Lists the keys of the settings in which the runs differ."""
    keys = []
    for run in runs:
        keys += run["settings"]
    return list(dict.fromkeys(keys))


def _scores(runs: Sequence[Run]) -> dict[str, Score]:
    scores = {}
    for run in runs:
        if score := score_of(run):
            scores[run["name"]] = score
    return scores


def _answers_table(first_column: str, runs: Sequence[Run]) -> Table:
    """Tabulates what `quantkiln ask` has counted, for the runs that it has asked."""
    rows = [[run["name"], *run["asked"].tally.cells()] for run in runs if run["asked"]]
    return [first_column, *tally.HEADER], rows


def _table(first_column: str, runs: Sequence[Run], columns: Mapping[str, Column]) -> Table:
    """Makes a row for each run. The first column has its name."""
    rows = []
    for run in runs:
        cells = [column(run) for column in columns.values()]
        rows.append([run["name"], *cells])
    return [first_column, *columns], rows


def _wide_tables(runs: Sequence[Run], changes: Mapping[str, Column]) -> list[Table]:
    """Returns the tables for Markdown and HTML, which can be of any width."""
    settings: dict[str, Column] = {key: partial(_setting_cell, key) for key in _keys_of(runs)}
    tables = [_table("run", runs, {**settings, **_COLUMNS, **changes, **_BEST})]
    scores = _scores(runs)
    kind_rows = []
    for name, score in scores.items():
        kind_count = len(score.figures["kinds"])
        without_mean = score_rows(score)[:kind_count]
        kind_rows += [[name, *row] for row in without_mean]
    has_several_kinds = len(kind_rows) > len(scores)
    if has_several_kinds:
        tables.append((["run", *score_header(*scores.values())], kind_rows))
    if any(run["asked"] for run in runs):
        tables.append(_answers_table("run", runs))
    return tables


def _print_narrow(runs: Sequence[Run], changes: Mapping[str, Column], notes: Sequence[str]) -> None:
    """Prints several tables, as one would not fit a terminal.

    Each begins with the runs' numbers, and only the first has their names too.
    """
    numbered = []
    for number, run in enumerate(runs, 1):
        numbered.append(run | {"name": str(number), "full_name": run["name"]})
    overview: dict[str, Column] = {"run": lambda run: run["full_name"]}
    overview |= {name: _COLUMNS[name] for name in _NARROW_COLUMNS}
    tables = [_table("#", numbered, overview | _BEST)]
    if _keys_of(runs):
        tables.append(_table("#", numbered, {"settings that differ": _all_settings_cell}))
    if changes:
        tables.append(_table("#", numbered, changes))
    scores = _scores(numbered)
    kind_rows = []
    for name, score in scores.items():
        kind_rows += [[name, *row] for row in score_rows(score)]
    if kind_rows:
        tables.append((["#", *score_header(*scores.values())], kind_rows))
    if any(run["asked"] for run in runs):
        tables.append(_answers_table("#", numbered))

    for header, rows in tables:
        print_table(header, rows, WIDTH)
        say("")
    for note in notes:
        say(fill(note, WIDTH, subsequent_indent="  "))


def _print_csv(runs: Sequence[Run], with_changes: bool) -> None:
    settings = _keys_of(runs)
    figures = list(_CSV_FIGURES)
    if with_changes:
        figures += _CSV_CHANGES
    kind_figures = list(product(kinds_in(runs), _CSV_OF_KINDS))
    kind_header = [f"{kind}.{key}" for kind, key in kind_figures]
    rows = [["run", *settings, *figures, *kind_header, *_CSV_OF_ANSWERS]]
    for run in runs:
        row = [run["name"]]
        row += [run["settings"].get(key) for key in settings]
        row += [run[key] for key in figures]
        row += [run["kinds"].get(kind, {}).get(key) for kind, key in kind_figures]
        row += [run[key] for key in _CSV_OF_ANSWERS]
        rows.append(row)
    writer = csv.writer(sys.stdout)
    for row in rows:
        writer.writerow([_csv_cell(value) for value in row])


def _legend(runs: Sequence[Run]) -> Iterator[str]:
    """Yields the notes on how the runs are ranked, and on the marks in the tables."""
    by_reference = defaultdict(list)
    for run in runs:
        if score := score_of(run):
            by_reference[score.against.digest].append(run["name"])
    if len(by_reference) > 1:
        groups = "; ".join(listed(names, "and") for names in by_reference.values())
        yield (
            "These groups were scored against different models, "
            f"so each is ranked by itself: {groups}."
        )

    # "text" is the digest of the token ids that a run was scored on, or None if it has no score.
    scored = [run for run in runs if run["text"]]
    are_all_rivals = all(are_rivals(run, other) for run, other in combinations(scored, 2))
    frontier = sorted((run["bytes"], run["kl"]) for run in runs if run["best"])
    if not are_all_rivals:
        yield (
            "* No other run for the same engine, with the same reference and tokenizer, "
            "beats it on both size and KL."
        )
    elif frontier:
        points = "; ".join(f"{size(count)} at {kl:.3g}" for count, kl in frontier)
        yield f"* No other run beats it on both size and KL, noise aside. The frontier: {points}."

    if any(run["resumed"] for run in runs):
        yield (
            f"{RESUMED} The run found part of its work in the cache. From nothing, it takes longer."
        )
    if any(run["kl_error"] is not None for run in runs):
        yield (
            "± is one standard error over the scored windows. "
            "A difference of less than two, paired, is noise."
        )
    yield from how_asked({run["name"]: run["asked"] for run in runs if run["asked"]})


def _with_baseline(folders: list[Path], text: str) -> tuple[list[Path], int]:
    """Returns the folders with the baseline among them, and its index.

    `text` is an output's path or a run's name. An output that was not among them comes first.
    """
    path = Path(text).expanduser()
    places = [folder.resolve() for folder in folders]
    if (path / NAME).is_file():
        if path.resolve() in places:
            return folders, places.index(path.resolve())
        return [path, *folders], 0
    names = [place.name for place in places]
    if names.count(text) != 1:
        raise UserError(
            f"--baseline {text} is no output, and not the name of one run. "
            f"{choices(text, set(names))}"
        )
    return folders, names.index(text)


def _csv_cell(value: object) -> str:
    """Writes a value. Text that begins like a formula gets a quote, or a spreadsheet runs it."""
    if value is None:
        return ""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return cell(value)
