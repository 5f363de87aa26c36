"""`quantkiln package`: makes an output or a sweep ready to upload."""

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
# By option: the pattern that its value must match, and that pattern in words.
_FORMS = {
    "base_model": _HUB_ID,
    "repo": _HUB_ID,
    "license": (r"\w[\w.+-]*", "the Hub's word for a licence, such as apache-2.0"),
    "name": (r"\w[\w.-]*", "letters, digits, dots and dashes"),
}


def main(arguments: list[str]) -> None:
    flags = _parsed(arguments)
    options = _options(flags)
    folder = flags.folder
    output = Output(flags.destination)
    output.check([folder], [Path.cwd()])
    warnings = _missing_points(folder)
    changes = []
    with output.claimed():
        if flags.update and output.occupied:
            changes = write_updated(folder, output, options, flags.repo, warnings.append)
        else:
            if flags.update:
                warnings.append(f"{output.path} had no package to update, so this is a new one.")
            _write_new(folder, output, options, flags.repo, warnings.append)
        sizes = _sizes_in(output.staging)
        output.commit()

    warnings = list(dict.fromkeys(warnings))
    if flags.json:
        print_json({"output": output.path, "files": list(sizes), "warnings": warnings})
        return
    first_manifest = read_manifest(outputs_in(output.path)[0])
    repo = first_manifest.notes[PUBLISHED_AS]["repo"] or "YOUR/NAME"
    for warning in warnings:
        say(f"Warning: {warning}")
    say(*changes)
    say(f"Wrote {output.path}: {len(sizes)} files, {size(sum(sizes.values()))}.")
    for name, count in sizes.items():
        if name.endswith(TENSOR_FILES):
            say(f"  {size(count):>8}  {name}")
    say(f"Next: read its {CARD}, then hf upload {repo} {shlex.quote(str(flags.destination))} .")


def _parsed(arguments: list[str]) -> Namespace:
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
    return parser.parse_args(arguments)


def _write_new(
    folder: Path, output: Output, options: Options, repo: str | None, warn: Warn
) -> None:
    _refuse_occupied(output)
    points = [Contents.of(place, options, warn) for place in outputs_in(folder)]
    if not points[0].base_model:
        warn(
            "The source was a local folder, so the card has no base_model. "
            "Name its Hub id with --base-model."
        )
    if "license" not in points[0].metadata:
        warn(
            "The source's model card names no licence, so this one has none. "
            "Name it with --license."
        )
    as_ladder = all(point.label for point in points)
    Repository.of(by_name(points, as_ladder), as_ladder, repo).write(output.staging)
    _refuse_occupied(output)  # a user may have put something there while the weights were copied


def _sizes_in(folder: Path) -> dict[str, int]:
    """Returns the size of each file, but for those in hidden folders such as .git."""
    sizes = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not name.startswith("."):
            sizes[name] = path.stat().st_size
    return sizes


def _options(flags: Namespace) -> Options:
    for key, (pattern, description) in _FORMS.items():
        value = getattr(flags, key)
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise UserError(f"--{key.replace('_', '-')} takes {description}, and not {value!r}.")
    return Options(flags.base_model, flags.license, flags.name, flags.trust)


def _missing_points(folder: Path) -> list[str]:
    """Returns a warning for each run that the user may expect in the package, and will not find."""
    if (folder / NAME).exists():
        inner = [path.parent.name for path in sorted(folder.glob(f"*/{NAME}"))]
        if not inner:
            return []
        return [
            f"{folder} is one run's output, so the runs inside it are left out: "
            f"{listed(inner, 'and')}. Give a sweep an output of its own."
        ]
    warnings = []
    for log in sorted(folder.glob(f"*{LOG}")):
        name = log.name.removesuffix(LOG)
        if not (folder / name).exists():
            warnings.append(
                f"The point {name} did not finish, so it is left out. Run the sweep again for it."
            )
    return warnings


def _refuse_occupied(output: Output) -> None:
    if output.occupied:
        raise UserError(
            f"{output.path} is not empty. Name a new folder or, to add to a package, add --update."
        )
