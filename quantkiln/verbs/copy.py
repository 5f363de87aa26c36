"""`quantkiln copy`: copies a recipe out to edit."""

from pathlib import Path

from pipeline.errors import UserError
from pipeline.files import write_atomically
from quantkiln.cli import parser_for
from quantkiln.compose.library import SUFFIXES, Library
from quantkiln.showing.terminal import say


def main(arguments: list[str]) -> None:
    parser = parser_for("copy", results=False)
    parser.add_argument("name", help="a recipe")
    parser.add_argument(
        "destination",
        nargs="?",
        default="recipes",
        help="a YAML file or a folder (default: recipes)",
    )
    options = parser.parse_args(arguments)
    source = Library().recipe(options.name.removeprefix("recipe=")).path
    destination = Path(options.destination).expanduser()
    names_a_file = destination.suffix.lower() in SUFFIXES
    target = destination if names_a_file else destination / source.name
    if target.exists():
        raise UserError(f"{target} exists. Name another destination.")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, source.read_bytes())
    say(f"Wrote {target}. Edit it, then: run recipe={target}")
