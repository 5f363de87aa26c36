"""The command line, and the same jobs from Python.

What this file exports is public; the rest is internal.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.errors import UserError
    from quantkiln.api import plan, run
    from quantkiln.results import BoundMissed, Plan, Result

__all__ = ["BoundMissed", "Plan", "Result", "UserError", "plan", "run"]
HOME = Path(__file__).parent


def __getattr__(name: str) -> object:
    """Imports a public name on first use, so that Hydra is imported only to compose a recipe."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in ("pipeline", "stages"):
        spec = find_spec(package)
        if spec and Path(spec.origin or "").parent != HOME.parent / package:
            raise ImportError(
                f"quantkiln needs the name {package}, which {spec.origin} has. Rename that one."
            )
    return getattr(import_module("quantkiln.api"), name)
