"""The commands' process. `pipeline` and `stages` are common names, and a user's folder may come first on its path."""

import gc
import io
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder

from quantkiln import HOME


class _OwnPackages:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return (
            PathFinder.find_spec(name, [str(HOME.parent)])
            if name in ("pipeline", "stages")
            else None
        )


def main(*verb: str) -> None:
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
