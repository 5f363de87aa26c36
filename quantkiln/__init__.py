"""The command line. Nothing in this package is a public API."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

HOME = Path(__file__).parent


class _OwnPackages:
    """`pipeline` and `stages` are common names, and a user's folder may come first on the path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(HOME.parent)]) if name in ("pipeline", "stages") else None


sys.meta_path.insert(0, _OwnPackages)
