"""Sets up the process that the `quantkiln` and `run` commands run in."""

import gc
import io
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder

from quantkiln import HOME


class _OwnPackages:
    """An import hook that finds quantkiln's own `pipeline` and `stages`.

    Those are common names, and a user's folder may come first on the path.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("pipeline", "stages"):
            return None
        return PathFinder.find_spec(name, [str(HOME.parent)])


def main(*verb: str) -> None:
    """Runs the command line, with `verb` in front of its arguments, and exits."""
    sys.meta_path.insert(0, _OwnPackages)
    from quantkiln.cli import dispatch

    for stream in (sys.stdout, sys.stderr):  # Windows would give a pipe the console's code page
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    gc.set_threshold(200_000)  # importing torch and planning make many objects and no garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = dispatch([*verb, *sys.argv[1:]])
    gc.freeze()
    sys.exit(code)


def run() -> None:
    main("run")


if __name__ == "__main__":
    main()
