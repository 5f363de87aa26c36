"""`quantkiln cache`"""

from pathlib import Path

from rich.filesize import decimal as size

from pipeline.cache import clear, contents
from pipeline.errors import UserError
from pipeline.settings import CacheSettings
from quantkiln.cli import parser_for
from quantkiln.showing.terminal import print_json, print_table, say


def main(arguments: list[str]) -> None:
    parser = parser_for("cache")
    parser.usage = "quantkiln cache [clear] [cache.dir=FOLDER] [--json]"
    options, words = parser.parse_known_args(arguments)
    folders = [
        Path(word.partition("=")[2]).expanduser() for word in words if word.startswith("cache.dir=")
    ]
    if strays := [word for word in words if word != "clear" and not word.startswith("cache.dir=")]:
        raise UserError(f"{strays[0]} means nothing here. The usage is: {parser.usage}")
    root = CacheSettings(*folders[-1:]).root  # type: ignore[arg-type]
    found = contents(root)
    total = sum(kind["bytes"] for kind in found.values())
    if "clear" in words:
        clear(root)
    if options.json:
        print_json({"dir": root, "bytes": total, "contents": found, "cleared": "clear" in words})
        return
    say(
        f"Removed {size(total)} from {root}."
        if "clear" in words
        else f"{root} holds {size(total)}."
    )
    if found and "clear" not in words:
        print_table(
            ["kind", "results", "parts", "size"],
            [(k, v["results"], v["parts"], size(v["bytes"])) for k, v in found.items()],
        )
