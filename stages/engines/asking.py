"""Starts the user's own engine in a process group of its own.

For an engine that is a Python package, it also puts a question and gets the answer. The *asker* is
the module that does so in the engine's own python: vllm_question.py or mlx_question.py.
"""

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
    """The environment variables for an engine that is a Python package."""
    # vLLM calls programs beside its python, such as ninja.
    search_path = f"{python.parent}{os.pathsep}{os.getenv('PATH', '')}"
    return {**os.environ, **asker.ENVIRONMENT, "PATH": search_path}


def engine_python(command_name: str, path: Path | None) -> Path:
    """The python in `path` or, without one, that beside the engine's command."""
    if path is None:
        command = shutil.which(command_name)
        if not command:
            raise UserError(f"There is no {command_name} on PATH. {_WHERE}")
        path = Path(command).resolve().parent
    folders = [path.parent] if path.is_file() else [path, path / "bin", path / "Scripts"]
    search = os.pathsep.join(map(str, folders))
    python = shutil.which("python", path=search) or shutil.which("python3", path=search)
    if not python:
        raise UserError(f"{path} has no python. {_WHERE}")
    return Path(python).absolute()


@contextmanager
def started(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in the folder for as long as the context lasts.

    What it prints goes to the file "log" there. Nothing that it starts outlives it.
    """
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
    """Runs a command to its end, and gives its exit code and all that it printed."""
    with started(command, folder, variables) as engine:
        try:
            engine.wait(seconds)
        except subprocess.TimeoutExpired:
            raise UserError(
                f"{title} gave no answer in {seconds:g} s, and was stopped. "
                "For a large model, raise --engine-timeout."
            ) from None
    return engine.returncode, (folder / "log").read_text("utf-8", errors="replace")


def ask(
    title: str, asker: ModuleType, python: Path, question: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """Has the script `asker` answer a question in the engine's own python.

    The answer has log-probabilities, or a message under "error".
    """
    variables = environment_of(python, asker)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "question.json").write_text(json.dumps(question), "utf-8")
        # The script runs as a copy, since beside its source our vllm.py would hide the engine.
        script = shutil.copy(str(asker.__file__), folder)
        code, log = run_engine(title, [python, script, folder], folder, seconds, variables)
        if not (folder / "answer.json").exists():
            last_lines = " ".join(log.strip().splitlines()[-2:])
            return {"error": f"it ended with code {code}: {last_lines}"}
        answer: dict[str, Any] = json.loads((folder / "answer.json").read_bytes())
    if answer.get("is_missing"):
        raise UserError(f"{python} cannot import {title.lower()}. {_WHERE}")
    if "error" in answer and question["tp"] > 1:
        # A worker's own message is only in the log.
        first_error = re.search(r"\b\w+Error: .*", log)
        if first_error:
            answer["error"] = first_error[0]
    return answer
