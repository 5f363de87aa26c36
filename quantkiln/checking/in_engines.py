"""What `verify --engine` does with each real engine. A check is made first, so that a wrong path is refused at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any

from pipeline.errors import UserError
from pipeline.ranks import Layout
from pipeline.store import Store
from stages.engines import mlx_question, vllm_question
from stages.engines.asking import ask, engine_python
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import flags_for
from stages.engines.llama_cpp import ALWAYS_STARTED, LLAMA_CPP
from stages.engines.llama_cpp_programs import AWKWARD_TEXT, LlamaCpp
from stages.engines.ollama_server import Ollama
from stages.formats.gguf.container import open_gguf, towers_beside
from stages.formats.gguf.vocabulary import trained_tokenizer
from stages.models.model import is_quantized, model_of
from stages.sources.companions import tokenizer_files

Result = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    store: Store
    path: Path  # its folder, or the file that was named
    tp: int
    source: Store | None


def _in_python(
    title: str, asker: ModuleType, python: Path, seconds: float, subject: Subject, result: Result
) -> None:
    from stages.engines.agreement import question_about

    answer = ask(
        title,
        asker,
        python,
        question := question_about(subject.store, subject.path, subject.tp),
        seconds,
    )
    if "error" in answer:
        raise UserError(f"{title} does not run it: {shorten(answer['error'], 600)}")
    _judge(title, subject.store, question | answer, result)


def _in_llama_cpp(engine: LlamaCpp, subject: Subject, result: Result) -> None:
    from stages.engines.agreement import TOKENS, TOP

    model = model_of(subject.store)
    flags = flags_for(LLAMA_CPP.limits_on(CheckpointView("gguf", subject.store, Layout())))
    answer = engine.answer(file := model.files[0], min(TOKENS, model.positions), TOP, flags)
    if (metadata := open_gguf(file)[1]).get("tokenizer.ggml.add_bos_token"):
        answer["tokens"][0] = metadata["tokenizer.ggml.bos_token_id"]  # as the model saw them
    # Its kernels round activations to 8 bits or to the weights' dtype, and its activation functions to float16.
    is_coarse = is_quantized(subject.store) or model.dtype.itemsize == 2
    _judge(
        "llama.cpp",
        subject.store,
        answer | {"dtype": "bfloat16" if is_coarse else "float16"},
        result,
    )
    owner = model_of(subject.source or subject.store)
    if not tokenizer_files(owner.companions):
        result["remarks"].append(
            "There is no tokenizer to compare token ids with. Name its model in --against."
        )
        return
    tokenizer = trained_tokenizer(owner)
    specials = [
        token
        for token in tokenizer.all_special_tokens
        if tokenizer.convert_tokens_to_ids(token) < model.vocab
    ]
    text = AWKWARD_TEXT + "".join(specials[:20]) + "."
    ours, theirs = tokenizer(text).input_ids, engine.token_ids(file, text)
    if ours[-1] == tokenizer("a").input_ids[-1] and not metadata.get(
        "tokenizer.ggml.add_eos_token"
    ):
        ours.pop()
    if metadata.get("tokenizer.ggml.model") in ALWAYS_STARTED and ours[0] != tokenizer.bos_token_id:
        ours.insert(0, tokenizer.bos_token_id)
    if ours != theirs:
        same = next(
            (at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]),
            -1,
        )
        result["problems"].append(
            f"llama.cpp gives other token ids than the tokenizer, from {tokenizer.decode(ours[same:][:4])!r} on."
        )
    result["checked"].append("llama.cpp's token ids")


def _in_ollama(engine: Ollama, subject: Subject, result: Result) -> None:
    from stages.engines.agreement import TOKENS, TOP

    model = model_of(subject.store)
    tokenizer = trained_tokenizer(model_of(subject.source or subject.store))
    files = [model.files[0], *(towers_beside(model.files[0])[:1] if subject.path.is_dir() else ())]
    answer = engine.answer(files, tokenizer, min(TOKENS, model.positions // 2), TOP)
    _judge("Ollama", subject.store, answer | {"dtype": "bfloat16"}, result)


def _judge(title: str, store: Store, answer: dict[str, Any], result: Result) -> None:
    from stages.engines.agreement import agreement

    found, name = agreement(store, answer), f"{title} {answer.get('version', '')}".strip()
    result["engine"] = {key: answer[key] for key in ("version", "dtype") if key in answer} | asdict(
        found
    )
    result["remarks" if found.holds else "problems"].append(
        f"The log-probabilities of {name} are typically {found.distance:.3g} from ours, "
        f"and {answer['dtype']} explains up to {found.allowed:.3g}."
    )
    result["checked"].append(f"{title}'s log-probabilities")


CHECKS: dict[str, Callable[[Path | None, float], Callable[[Subject, Result], None]]] = {
    "vllm": lambda path, seconds: partial(
        _in_python, "vLLM", vllm_question, engine_python("vllm", path), seconds
    ),
    "mlx": lambda path, seconds: partial(
        _in_python, "mlx-lm", mlx_question, engine_python("mlx_lm", path), seconds
    ),
    "llama_cpp": lambda path, seconds: partial(_in_llama_cpp, LlamaCpp.at(path, seconds)),
    "ollama": lambda path, seconds: partial(_in_ollama, Ollama.at(path, seconds)),
}
