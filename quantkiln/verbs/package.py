"""`quantkiln package`"""

from __future__ import annotations

import re
import shlex
from argparse import Namespace
from pathlib import Path

from rich.filesize import decimal as size

from pipeline.errors import UserError, listed
from pipeline.manifest import NAME, TENSOR_FILES
from pipeline.output import LOG, Output
from quantkiln.cli import as_path, parser_for
from quantkiln.publish.contents import Contents, Options, Warn
from quantkiln.publish.repository import PUBLISHED_AS, Repository, by_name
from quantkiln.publish.update import write_updated
from quantkiln.showing.terminal import print_json, say
from stages.models.manifests import outputs_in, read_manifest
from stages.sources.cards import CARD
from stages.sources.hub import HUB_ID

_HUB_ID = HUB_ID, "a Hub id, such as owner/name"
_FORMS = {
    "base_model": _HUB_ID,
    "repo": _HUB_ID,
    "license": (r"\w[\w.+-]*", "the Hub's word for a licence, such as apache-2.0"),
    "name": (r"\w[\w.-]*", "letters, digits, dots and dashes"),
}


def main(arguments: list[str]) -> None:
    parser = parser_for("package", opens_models=True)
    parser.add_argument(
        "folder", type=as_path, help="an output or a sweep's folder, which is not changed"
    )
    parser.add_argument("destination", type=as_path, help="a new or empty folder")
    parser.add_argument(
        "--update", action="store_true", help="add to the package in that folder, or replace in it"
    )
    parser.add_argument(
        "--base-model", metavar="ID", help="the source's Hub id, if it was read from a folder"
    )
    parser.add_argument(
        "--license",
        metavar="ID",
        type=str.lower,
        help="if the source's model card does not name it",
    )
    parser.add_argument(
        "--name", help="of the model, in the card and in GGUF files (default: the source's)"
    )
    parser.add_argument(
        "--repo", metavar="ID", help="where it will be on the Hub, for the card's commands"
    )
    given = parser.parse_args(arguments)
    options, folder, output = _options(given), given.folder, Output(given.destination)
    output.check([folder], [Path.cwd()])
    warnings = _missing_points(folder)
    changes = []
    with output.claimed():
        if given.update and output.occupied:
            changes = write_updated(folder, output, options, given.repo, warnings.append)
        else:
            if given.update:
                warnings.append(f"{output.path} had no package to update, so this is a new one.")
            _write_new(folder, output, options, given.repo, warnings.append)
        files = _sizes_in(output.staging)
        output.commit()
    warnings = list(dict.fromkeys(warnings))
    if given.json:
        print_json({"output": output.path, "files": list(files), "warnings": warnings})
        return
    repo = read_manifest(outputs_in(output.path)[0]).notes[PUBLISHED_AS]["repo"]
    say(
        *(f"Warning: {warning}" for warning in warnings),
        *changes,
        f"Wrote {output.path}: {len(files)} files, {size(sum(files.values()))}.",
        *(
            f"  {size(count):>8}  {name}"
            for name, count in files.items()
            if name.endswith(TENSOR_FILES)
        ),
        f"Next: read its {CARD}, then hf upload {repo or 'YOUR/NAME'} {shlex.quote(str(given.destination))} .",
    )


def _write_new(
    folder: Path, output: Output, options: Options, repo: str | None, warn: Warn
) -> None:
    _refuse_occupied(output)
    points = [Contents.of(place, options, warn) for place in outputs_in(folder)]
    if not points[0].base_model:
        warn(
            "The source was a local folder, so the card has no base_model. Name its Hub id with --base-model."
        )
    if "license" not in points[0].metadata:
        warn(
            "The source's model card names no licence, so this one has none. Name it with --license."
        )
    as_ladder = all(point.label for point in points)
    Repository.of(by_name(points, as_ladder), as_ladder, repo).write(output.staging)
    _refuse_occupied(output)  # a user may have put something there while the weights were copied


def _sizes_in(folder: Path) -> dict[str, int]:
    """Of its files, but for those in hidden folders such as .git."""
    sizes = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not name.startswith("."):
            sizes[name] = path.stat().st_size
    return sizes


def _options(given: Namespace) -> Options:
    for key, (pattern, what) in _FORMS.items():
        if (value := getattr(given, key)) is not None and not re.fullmatch(
            pattern, value, re.ASCII
        ):
            raise UserError(f"--{key.replace('_', '-')} takes {what}, and not {value!r}.")
    return Options(given.base_model, given.license, given.name, given.trust)


def _missing_points(folder: Path) -> list[str]:
    """Warnings of what the user may expect in the package."""
    if (folder / NAME).exists():
        inner = [path.parent.name for path in sorted(folder.glob(f"*/{NAME}"))]
        problem = f"{folder} is one run's output, so the runs inside it are left out: {listed(inner, 'and')}."
        return [f"{problem} Give a sweep an output of its own."] if inner else []
    stopped = (path.name.removesuffix(LOG) for path in sorted(folder.glob(f"*{LOG}")))
    unfinished = [name for name in stopped if not (folder / name).exists()]
    return [
        f"The point {name} did not finish, so it is left out. Run the sweep again for it."
        for name in unfinished
    ]


def _refuse_occupied(output: Output) -> None:
    if output.occupied:
        raise UserError(
            f"{output.path} is not empty. Name a new folder or, to add to a package, add --update."
        )
