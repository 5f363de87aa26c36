"""`quantkiln cache`: shows or clears the cache."""

from rich.filesize import decimal as size

from pipeline.cache import clear, contents
from pipeline.errors import UserError
from pipeline.settings import CacheSettings
from quantkiln.cli import as_path, parser_for
from quantkiln.showing.terminal import print_json, print_table, say


def main(arguments: list[str]) -> None:
    parser = parser_for("cache")
    parser.usage = "quantkiln cache [clear] [cache.dir=FOLDER] [--json]"
    options, words = parser.parse_known_args(arguments)
    settings = CacheSettings()
    for word in words:
        if word.startswith("cache.dir="):
            settings = CacheSettings(as_path(word.removeprefix("cache.dir=")))
        elif word != "clear":
            raise UserError(f"{word} means nothing here. The usage is: {parser.usage}")
    root = settings.root
    kinds = contents(root)
    total = sum(counts["bytes"] for counts in kinds.values())
    is_clearing = "clear" in words
    if is_clearing:
        clear(root)

    if options.json:
        print_json({"dir": root, "bytes": total, "contents": kinds, "cleared": is_clearing})
    elif is_clearing:
        say(f"Removed {size(total)} from {root}.")
    else:
        say(f"{root} holds {size(total)}.")
        rows = []
        for kind, counts in kinds.items():
            rows.append([kind, counts["results"], counts["parts"], size(counts["bytes"])])
        if rows:
            print_table(["kind", "results", "parts", "size"], rows)
