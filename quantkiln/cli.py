"""Picks the verb, and turns whatever stops it into a few lines and an exit code."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from pipeline.errors import UserError, cause, choices, writing
from pipeline.progress import printable

VERBS = {
    "run": "run a recipe, or a sweep with -m (the same as the `run` command)",
    "list": "show the recipes and presets",
    "copy": "copy a recipe out to edit",
    "plan": "check a recipe, and show its files, time, memory and disk; reads no weights",
    "diff": "what differs between two recipes, revisions or outputs, and what follows",
    "inspect": "what a checkpoint holds",
    "verify": "whether a checkpoint is whole, obeys its format, and matches its source",
    "ask": (
        "have a real engine answer questions, and count the answers that end, loop and are right"
    ),
    "compare": "finished runs side by side",
    "package": "make an output or a sweep ready to upload, with a model card and no local path",
    "replay": "run an output's manifest again, and compare the bytes",
    "cache": "show or clear the cache",
}


def dispatch(arguments: Sequence[str]) -> int:
    """Runs the verb that the first argument names, and returns the exit code."""
    verb = arguments[0] if arguments else "--help"
    try:
        if verb in ("-h", "--help"):
            lines = [f"  {name:8} {purpose}" for name, purpose in VERBS.items()]
            print("usage: quantkiln COMMAND [--help]\n\n" + "\n".join(lines))
        elif verb == "--version":
            print(import_module("importlib.metadata").version("quantkiln"))
        elif verb not in VERBS:
            raise UserError(f"{verb} is no command of quantkiln. {choices(verb, VERBS)}")
        else:
            with writing():
                module = import_module(f"quantkiln.verbs.{verb}")
                exit_code = module.main(list(arguments[1:]))
                return int(exit_code or 0)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"Error: {printable(explanation(error))}", file=sys.stderr)
        return 2 if verb == "diff" else 1  # diff's 1 says that the sides differ
    return 0


def explanation(error: BaseException) -> str:
    """Says what went wrong, without a traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {cause(error)}. Check the path and its permissions."
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {cause(error)}{place}. HYDRA_FULL_ERROR=1 shows the traceback."


def parser_for(
    verb: str, results: bool = True, opens_models: bool = False
) -> argparse.ArgumentParser:
    """Makes a verb's parser. `results` adds --json, and `opens_models` adds --trust."""
    parser = argparse.ArgumentParser(
        f"quantkiln {verb}", description=VERBS[verb], allow_abbrev=False
    )
    if results:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    if opens_models:
        parser.add_argument(
            "--trust", action="store_true", help="run the model's own code, and its declared family"
        )
    return parser


def as_path(text: str) -> Path:
    return Path(text).expanduser()
