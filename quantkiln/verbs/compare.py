"""`quantkiln compare`"""

from __future__ import annotations

import csv
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product, starmap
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
from quantkiln.comparing.ranking import Run, are_rivals, compared, score_of
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import typed
from quantkiln.showing.html import refuse_other_than_page
from quantkiln.showing.markdown import markdown, markdown_table
from quantkiln.showing.scores import header as score_header
from quantkiln.showing.scores import meaning, score_rows, with_error
from quantkiln.showing.terminal import cell, print_json, print_table, say, size_change
from stages.models.manifests import manifest_folder, outputs_in, read_manifest
from stages.sources.companions import WHOLE_MODELS, matches
from stages.sources.hub import with_its_folder

WIDTH, RESUMED = 100, "+"
_OF_A_SCORE = [
    f"evaluate.{key}"
    for key in ("reference", "adapter", "path", "samples", "seq_len", "column", "separator")
]
_CSV = "bytes bits_per_weight kl perplexity seconds peak_memory best kl_error kl_p99 top1 failed kl_p999 resumed"
_CSV_OF_ANSWERS = ("ended", "looped", "right")
_CSV_OF_KINDS, _CSV_CHANGES = (
    ("kl", "kl_error", "kl_p999", "top1"),
    ("bytes_change", "kl_change", "kl_change_error"),
)


def _shown(key: str, form: Callable[[Any], str]) -> Callable[[Run], str]:
    return lambda run: "" if run[key] is None else form(run[key])


def _with_error(key: str, form: str) -> Callable[[Run], str]:
    return lambda run: "" if run[key] is None else with_error(run[key], run[f"{key}_error"], form)


_COLUMNS: dict[str, Callable[[Run], str]] = {
    "size": _shown("bytes", size),
    "bits/weight": _shown("bits_per_weight", "{:.2f}".format),
    "KL": _with_error("kl", "{:.4g}"),
    "KL 99.9%": _shown("kl_p999", "{:.3g}".format),
    "top-1": _shown("top1", "{:.1%}".format),
    "perplexity": _shown("perplexity", "{:.5g}".format),
    "time": lambda run: f"{run['seconds']:.1f} s{RESUMED * run['resumed']}",
    "memory": _shown("peak_memory", size),
}
_BEST: dict[str, Callable[[Run], str]] = {
    "best": lambda run: "failed its bound" if run["failed"] else "*" * run["best"]
}
_CHANGES: dict[str, Callable[[Run], str]] = {
    "size change": lambda run: "" if run["baseline"] else _shown("bytes_change", size_change)(run),
    "KL change": lambda run: (
        "baseline"
        if run["baseline"]
        else _with_error("kl_change", "{:+.3g}")(run) + " (noise)" * bool(run["within_noise"])
    ),
}


def main(arguments: list[str]) -> None:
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
    options = parser.parse_args(arguments)
    folders, baseline = (
        [run for folder in options.folders for run in outputs_in(with_its_folder(folder))],
        None,
    )
    _refuse_unscored_models(folders)
    if options.baseline:
        folders, baseline = _with_baseline(folders, options.baseline)
    runs, changes = compared(folders, baseline), _CHANGES if options.baseline else {}
    settings = {key: partial(_setting, key) for key in _keys_of(runs)}
    scores = {run["name"]: score for run in runs if (score := score_of(run))}
    by_kind = [
        [name, *row]
        for name, each in scores.items()
        for row in score_rows(each)[: len(each.figures["kinds"])]
    ]
    tables = [_table(runs, settings | _COLUMNS | changes | _BEST)]
    tables += (
        [(["run", *score_header(*scores.values())], by_kind)] if len(by_kind) > len(scores) else []
    )
    tables += _answers_table(runs)
    notes = [*(f"{name}: {meaning(score)}" for name, score in scores.items()), *_legend(runs)]
    if options.html:
        from quantkiln.comparing.page import page

        refuse_other_than_page(options.html)
        write_atomically(options.html, page(tables, notes, runs).encode())
    if options.json:
        print_json(runs)
    elif options.csv:
        _print_csv(runs, (*_CSV.split(), *(_CSV_CHANGES if options.baseline else ())))
    elif options.markdown:
        say("\n\n".join([*starmap(markdown_table, tables), *map(markdown, notes)]))
    else:
        _print_narrow(runs, changes, notes)


def _refuse_unscored_models(places: Sequence[Path]) -> None:
    """Another tool's checkpoint has no figures yet. The remedy scores it as the first of ours was scored."""
    ours = [place for place in places if (manifest_folder(place) / NAME).exists()]
    for place in places:
        if place not in ours and (
            matches(place.name.lower(), WHOLE_MODELS) or (place / "config.json").exists()
        ):
            keys = flattened(read_manifest(ours[0]).config) if ours else {}
            scored = f"{place.name.removesuffix('.gguf')}-scored"
            given = {key: keys.get(key) for key in _OF_A_SCORE}
            if not given["evaluate.reference"]:
                given["evaluate.reference"] = keys.get("model.path") or "SOURCE"
                given["evaluate.adapter"] = keys.get("model.adapter")
            words = [
                f"{key}={typed(each) if isinstance(each, list) else each}"
                for key, each in given.items()
                if each
            ]
            scoring = shlex.join(
                ["run", "recipe=evaluate", f"model.path={place}", *words, f"output={scored}"]
            )
            raise UserError(
                f"{place} is no output of quantkiln. Score it, and compare {scored} in its place: {scoring}"
            )


def _setting(key: str, run: Run) -> str:
    """Empty if it did not apply to the run."""
    return cell(run["settings"].get(key, ""))


def _keys_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run["settings"]))


def _answers_table(runs: Sequence[Run]) -> list[tuple[list[str], list[list[str]]]]:
    """No table if `quantkiln ask` has asked none of them."""
    rows = [[run["name"], *run["asked"].tally.cells()] for run in runs if run["asked"]]
    return [(["run", *tally.HEADER], rows)] if rows else []


def _table(
    runs: Sequence[Run], columns: Mapping[str, Callable[[Run], str]]
) -> tuple[list[str], list[list[str]]]:
    return ["run", *columns], [
        [run["name"], *(show(run) for show in columns.values())] for run in runs
    ]


def _print_narrow(
    runs: Sequence[Run], changes: Mapping[str, Callable[[Run], str]], notes: Sequence[str]
) -> None:
    """One table would not fit a terminal. The first has the runs' names, and the others their numbers."""
    numbered = [run | {"name": str(number)} for number, run in enumerate(runs, 1)]
    header, rows = _table(
        runs,
        {key: _COLUMNS[key] for key in ("size", "bits/weight", "KL", "time", "memory")} | _BEST,
    )
    tables = [(["#", *header], [[str(number), *row] for number, row in enumerate(rows, 1)])]
    if _keys_of(runs):
        words = {
            "settings that differ": lambda run: " ".join(
                f"{key}={_setting(key, run)}" for key in run["settings"]
            )
        }
        tables.append(_table(numbered, words))
    tables += [_table(numbered, changes)] if changes else []
    scores = {run["name"]: score for run in numbered if (score := score_of(run))}
    if by_kind := [[name, *row] for name, score in scores.items() for row in score_rows(score)]:
        tables.append((["run", *score_header(*scores.values())], by_kind))
    tables += _answers_table(numbered)
    for (_, *header), rows in tables:
        print_table(["#", *header], rows, WIDTH)
        say("")
    say(*(fill(note, WIDTH, subsequent_indent="  ") for note in notes))


def _print_csv(runs: Sequence[Run], figures: Sequence[str]) -> None:
    keys = _keys_of(runs)
    of_kinds = list(
        product(dict.fromkeys(kind for run in runs for kind in run["kinds"]), _CSV_OF_KINDS)
    )
    rows = [["run", *keys, *figures, *map(".".join, of_kinds), *_CSV_OF_ANSWERS]]
    for run in runs:
        by_kind = (run["kinds"].get(kind, {}).get(key) for kind, key in of_kinds)
        rows.append(
            [run["name"], *map(run["settings"].get, keys), *(run[key] for key in figures), *by_kind]
        )
        rows[-1] += [run[key] for key in _CSV_OF_ANSWERS]
    csv.writer(sys.stdout).writerows(map(_inert, row) for row in rows)


def _legend(runs: Sequence[Run]) -> Iterator[str]:
    by_reference = defaultdict(list)
    for run in runs:
        if score := score_of(run):
            by_reference[score.against.digest].append(run["name"])
    if len(by_reference) > 1:
        groups = "; ".join(listed(names, "and") for names in by_reference.values())
        yield f"These groups were scored against different models, so each is ranked by itself: {groups}."
    if not all(starmap(are_rivals, combinations([run for run in runs if run["text"]], 2))):
        yield "* No other run for the same engine, with the same reference and tokenizer, beats it on both size and KL."
    elif frontier := sorted((run["bytes"], run["kl"]) for run in runs if run["best"]):
        points = "; ".join(f"{size(count)} at {kl:.3g}" for count, kl in frontier)
        yield f"* No other run beats it on both size and KL, noise aside. The frontier: {points}."
    if any(run["resumed"] for run in runs):
        yield f"{RESUMED} The run found part of its work in the cache. From nothing, it takes longer."
    if any(run["kl_error"] is not None for run in runs):
        yield "± is one standard error over the scored windows. A difference of less than two, paired, is noise."
    yield from how_asked({run["name"]: run["asked"] for run in runs if run["asked"]})


def _with_baseline(folders: list[Path], text: str) -> tuple[list[Path], int]:
    """And its place among them. An output that is not among them comes first."""
    path, names = Path(text).expanduser(), [folder.resolve().name for folder in folders]
    if (path / NAME).is_file():
        places = [folder.resolve() for folder in folders]
        return (
            (folders, places.index(path.resolve()))
            if path.resolve() in places
            else ([path, *folders], 0)
        )
    if names.count(text) != 1:
        raise UserError(
            f"--baseline {text} is no output, and not the name of one run. {choices(text, set(names))}"
        )
    return folders, names.index(text)


def _inert(value: object) -> str:
    """A spreadsheet would run text that begins like a formula."""
    text = "" if value is None else cell(value)
    return (
        f"'{text}"
        if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@"))
        else text
    )
