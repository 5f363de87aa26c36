"""`quantkiln list`"""

from quantkiln.cli import parser_for
from quantkiln.compose.library import GROUPS, Library
from quantkiln.showing.terminal import print_json, print_table


def main(arguments: list[str]) -> None:
    options, library = parser_for("list").parse_args(arguments), Library()
    groups = {"recipe": library.recipe_names()} | {
        group: library.presets(group) for group in GROUPS[1:]
    }
    found = {
        group: {name: file.purpose() for name, file in files.items() if not name.startswith("_")}
        for group, files in groups.items()
    }
    if options.json:
        print_json(found)
    else:
        print_table(
            ["", ""],
            [
                (f"{group}={name}", does)
                for group, each in found.items()
                for name, does in each.items()
            ],
        )
