"""`quantkiln list`: shows the recipes and presets."""

from quantkiln.cli import parser_for
from quantkiln.compose.library import GROUPS, File, Library
from quantkiln.showing.terminal import print_json, print_table


def main(arguments: list[str]) -> None:
    options = parser_for("list").parse_args(arguments)
    library = Library()
    purposes = {"recipe": _purposes(library.recipe_names())}
    for group in GROUPS:
        if group != "model":
            purposes[group] = _purposes(library.presets(group))
    if options.json:
        print_json(purposes)
        return
    rows = []
    for group, by_name in purposes.items():
        rows += [(f"{group}={name}", purpose) for name, purpose in by_name.items()]
    print_table(["", ""], rows)


def _purposes(files: dict[str, File]) -> dict[str, str]:
    return {name: file.purpose() for name, file in files.items() if not name.startswith("_")}
