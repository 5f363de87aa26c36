"""The command line, and the same jobs from Python. What this file exports is public; the rest is internal."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkiln.api import BoundMissed, Plan, Result, UserError, plan, run

__all__ = ["BoundMissed", "Plan", "Result", "UserError", "plan", "run"]
HOME = Path(__file__).parent


def __getattr__(name: str) -> object:
    """Hydra is imported only when a recipe is to be composed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in ("pipeline", "stages"):
        if package in sys.modules and Path(sys.modules[package].__file__ or "").parent != HOME.parent / package:
            raise ImportError(f"quantkiln needs the name {package}, which {sys.modules[package]} has. Rename that one.")
    return getattr(import_module("quantkiln.api"), name)


class _OwnPackages:
    """`pipeline` and `stages` are common names, and a user's folder may come first on the path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(HOME.parent)]) if name in ("pipeline", "stages") else None


sys.meta_path.insert(0, _OwnPackages)
