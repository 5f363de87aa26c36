"""Starts the user's own engine on the loopback interface, as a server of the OpenAI protocol."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stages.engines import mlx_question, vllm_question
from stages.engines.asking import engine_program, engine_python, environment_of, started
from stages.engines.ollama_server import Ollama
from stages.engines.server import LOOPBACK, MODEL, Server, free_port


@dataclass(frozen=True)
class Serving:
    """What a server is to load, and how much room it needs."""

    path: Path  # a model's folder, or its first GGUF file
    context: int  # tokens for one chat
    parallel: int  # chats at a time
    tp: int
    flags: Sequence[str]  # for the engine's command
    variables: Mapping[str, str]  # for its environment
    modelfile: str  # the text of Ollama's Modelfile, without its FROM lines


Starter = Callable[[Serving], AbstractContextManager[Server]]


def starter_for(engine: str, path: Path | None, seconds: float) -> Starter:
    """The function that starts the named engine's server.

    The engine is looked for at once, so that a wrong path is refused before any work.
    """
    if engine == "llama_cpp":
        return partial(_llama_server, engine_program("llama-server", path), seconds)
    if engine == "ollama":
        return partial(_ollama, Ollama.at(path, seconds))
    if engine == "mlx":
        return partial(_mlx_lm, engine_python("mlx_lm", path), seconds)
    return partial(_vllm, engine_python("vllm", path), seconds)


def _llama_server(
    program: Path, seconds: float, serving: Serving
) -> AbstractContextManager[Server]:
    command = [str(program), "--model", str(serving.path), "--jinja"]
    command += ["--parallel", str(serving.parallel)]
    command += ["--ctx-size", str(serving.context * serving.parallel)]  # which its slots divide
    return _listening("llama.cpp", command, os.environ, seconds, serving)


@contextmanager
def _ollama(ollama: Ollama, serving: Serving) -> Iterator[Server]:
    modelfile = f"{serving.modelfile}PARAMETER num_ctx {serving.context}\n"
    variables = {"OLLAMA_NUM_PARALLEL": str(serving.parallel), **serving.variables}
    with ollama.serving([serving.path], modelfile, variables) as server:
        yield replace(server, url=f"{server.url}/v1")


@contextmanager
def _mlx_lm(python: Path, seconds: float, serving: Serving) -> Iterator[Server]:
    command = [str(python), "-m", "mlx_lm", "server", "--model", str(serving.path)]
    variables = environment_of(python, mlx_question)
    with _listening("mlx-lm", command, variables, seconds, serving) as server:
        # It would take any other name for that of a model on the Hub.
        yield replace(server, model="default_model")


def _vllm(python: Path, seconds: float, serving: Serving) -> AbstractContextManager[Server]:
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", str(serving.path)]
    command += ["--served-model-name", MODEL, "--enforce-eager"]
    command += ["--max-model-len", str(serving.context)]
    command += ["--max-num-seqs", str(serving.parallel)]
    command += ["--tensor-parallel-size", str(serving.tp)]
    return _listening("vLLM", command, environment_of(python, vllm_question), seconds, serving)


@contextmanager
def _listening(
    title: str, command: list[str], variables: Mapping[str, str], seconds: float, serving: Serving
) -> Iterator[Server]:
    """Starts a server's command on a free port, and yields the server once it is ready."""
    port = free_port()
    command = [*command, *serving.flags, "--host", LOOPBACK, "--port", str(port)]
    with (
        tempfile.TemporaryDirectory() as folder,
        started(command, Path(folder), {**variables, **serving.variables}) as process,
    ):
        url = f"http://{LOOPBACK}:{port}"
        server = Server(title, url, seconds, process=process, log=Path(folder, "log"))
        server.wait_until_ready("health")
        yield replace(server, url=f"{server.url}/v1")
