"""Starts the user's own engine in a process group of its own, and gets the answer of one that is a Python package."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.errors import UserError
from pipeline.system import own_process

_WHERE = "Name the folder of its environment's python in --engine-path."


def engine_program(name: str, path: Path | None) -> Path:
    """The program in or near `path` or, without one, on PATH."""
    folders = [str(path), str(path / "bin"), str(path.parent)] if path else [None]
    for folder in folders:
        if program := shutil.which(name, path=folder):
            return Path(program).absolute()
    raise UserError(f"{path or 'PATH'} has no {name}. Name its folder in --engine-path.")


def environment_of(python: Path, asker: ModuleType) -> dict[str, str]:
    """The variables for an engine that is a Python package. vLLM calls programs beside its python, such as ninja."""
    return (
        os.environ
        | asker.ENVIRONMENT
        | {"PATH": f"{python.parent}{os.pathsep}{os.getenv('PATH', '')}"}
    )


def engine_python(command_name: str, path: Path | None) -> Path:
    """The python in `path` or, without one, that beside the engine's command."""
    if path is None:
        if not (command := shutil.which(command_name)):
            raise UserError(f"There is no {command_name} on PATH. {_WHERE}")
        path = Path(command).resolve().parent
    folders = [path.parent] if path.is_file() else [path, path / "bin", path / "Scripts"]
    search = os.pathsep.join(map(str, folders))
    if not (python := shutil.which("python", path=search) or shutil.which("python3", path=search)):
        raise UserError(f"{path} has no python. {_WHERE}")
    return Path(python).absolute()


@contextmanager
def started(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None
) -> Iterator[subprocess.Popen[bytes]]:
    """What it prints goes to the file "log" in the folder. Nothing that it starts outlives it."""
    with (
        (folder / "log").open("wb") as log,
        own_process(command, cwd=folder, env=variables, stdout=log, stderr=log) as engine,
    ):
        yield engine


def run_engine(
    title: str,
    command: Sequence[str | Path],
    folder: Path,
    seconds: float,
    variables: Mapping[str, str] | None = None,
) -> tuple[int, str]:
    """Its exit code, and all that it printed."""
    with started(command, folder, variables) as engine:
        try:
            engine.wait(seconds)
        except subprocess.TimeoutExpired:
            raise UserError(
                f"{title} gave no answer in {seconds:g} s, and was stopped. For a large model, raise --engine-timeout."
            ) from None
    return engine.returncode, (folder / "log").read_text("utf-8", errors="replace")


def ask(
    title: str, asker: ModuleType, python: Path, question: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """`asker` is the script that runs there. The answer has log-probabilities, or a message under "error"."""
    variables = environment_of(python, asker)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "question.json").write_text(json.dumps(question), "utf-8")
        script = shutil.copy(
            str(asker.__file__), folder
        )  # beside its source, our vllm.py would hide the engine
        code, text = run_engine(title, [python, script, folder], folder, seconds, variables)
        if not (folder / "answer.json").exists():
            return {
                "error": f"it ended with code {code}: {' '.join(text.strip().splitlines()[-2:])}"
            }
        answer: dict[str, Any] = json.loads((folder / "answer.json").read_bytes())
    if answer.get("is_missing"):
        raise UserError(f"{python} cannot import {title.lower()}. {_WHERE}")
    if "error" in answer and question["tp"] > 1:  # a worker's own message is only in the log
        answer["error"] = next(iter(re.findall(r"\b\w+Error: .*", text)), answer["error"])
    return answer
