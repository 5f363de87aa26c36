"""What `verify --engine` does with each real engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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

Result = dict[str, Any]  # the finding of `verify`, which each check adds to
_TRIED_SPECIAL_TOKENS = 20


@dataclass(frozen=True)
class Subject:
    """The checkpoint that an engine is to load, and the model that --against names."""

    store: Store
    path: Path  # its folder, or the file that was named
    tp: int
    source: Store | None


def _in_python(
    title: str, asker: ModuleType, python: Path, seconds: float, subject: Subject, result: Result
) -> None:
    """Checks an engine that is a Python package, by running `asker` in that engine's Python."""
    from stages.engines.agreement import question_about

    question = question_about(subject.store, subject.path, subject.tp)
    answer = ask(title, asker, python, question, seconds)
    if "error" in answer:
        raise UserError(f"{title} does not run it: {shorten(answer['error'], 600)}")
    _judge(title, subject.store, question | answer, result)


def _in_llama_cpp(engine: LlamaCpp, subject: Subject, result: Result) -> None:
    from stages.engines.agreement import TOKENS, TOP

    model = model_of(subject.store)
    flags = flags_for(LLAMA_CPP.limits_on(CheckpointView("gguf", subject.store, Layout())))
    file = model.files[0]
    answer = engine.answer(file, min(TOKENS, model.positions), TOP, flags)
    _, metadata = open_gguf(file)
    if metadata.get("tokenizer.ggml.add_bos_token"):
        answer["tokens"][0] = metadata["tokenizer.ggml.bos_token_id"]  # as the model saw them
    # Its kernels round activations to 8 bits or to the weights' dtype, and its activation
    # functions to float16.
    is_coarse = is_quantized(subject.store) or model.dtype.itemsize == 2
    dtype = "bfloat16" if is_coarse else "float16"
    _judge("llama.cpp", subject.store, answer | {"dtype": dtype}, result)
    _compare_token_ids(engine, subject, metadata, result)


def _compare_token_ids(
    engine: LlamaCpp, subject: Subject, metadata: Mapping[str, Any], result: Result
) -> None:
    """Has llama.cpp and the model's tokenizer cut an awkward text, and compares the ids."""
    model = model_of(subject.store)
    tokenizer_owner = model_of(subject.source or subject.store)
    if not tokenizer_files(tokenizer_owner.companions):
        result["remarks"].append(
            "There is no tokenizer to compare token ids with. Name its model in --against."
        )
        return
    tokenizer = trained_tokenizer(tokenizer_owner)
    specials = []
    for token in tokenizer.all_special_tokens:
        if tokenizer.convert_tokens_to_ids(token) < model.vocab:
            specials.append(token)
    text = AWKWARD_TEXT + "".join(specials[:_TRIED_SPECIAL_TOKENS]) + "."
    ours = tokenizer(text).input_ids
    theirs = engine.token_ids(model.files[0], text)

    # The two may differ in whether they add a first and a last token of their own accord.
    has_added_end = ours[-1] == tokenizer("a").input_ids[-1]
    if has_added_end and not metadata.get("tokenizer.ggml.add_eos_token"):
        ours.pop()
    if metadata.get("tokenizer.ggml.model") in ALWAYS_STARTED and ours[0] != tokenizer.bos_token_id:
        ours.insert(0, tokenizer.bos_token_id)

    if ours != theirs:
        differing = ours[_first_difference(ours, theirs) :]
        excerpt = tokenizer.decode(differing[:4])
        result["problems"].append(
            f"llama.cpp gives other token ids than the tokenizer, from {excerpt!r} on."
        )
    result["checked"].append("llama.cpp's token ids")


def _first_difference(ours: list[int], theirs: list[int]) -> int:
    """Returns the first position where the ids differ, or -1 if one list only is longer."""
    for position, (our_id, their_id) in enumerate(zip(ours, theirs, strict=False)):
        if our_id != their_id:
            return position
    return -1


def _in_ollama(engine: Ollama, subject: Subject, result: Result) -> None:
    from stages.engines.agreement import TOKENS, TOP

    model = model_of(subject.store)
    tokenizer = trained_tokenizer(model_of(subject.source or subject.store))
    files = [model.files[0]]
    if subject.path.is_dir():
        files += towers_beside(model.files[0])[:1]
    answer = engine.answer(files, tokenizer, min(TOKENS, model.positions // 2), TOP)
    _judge("Ollama", subject.store, answer | {"dtype": "bfloat16"}, result)


def _judge(title: str, store: Store, answer: dict[str, Any], result: Result) -> None:
    """Holds an engine's log-probabilities against ours, and adds the verdict to the result."""
    from stages.engines.agreement import agreement

    measured = agreement(store, answer)
    engine_facts = {key: answer[key] for key in ("version", "dtype") if key in answer}
    result["engine"] = engine_facts | asdict(measured)
    name = f"{title} {answer.get('version', '')}".strip()
    section = "remarks" if measured.holds else "problems"
    result[section].append(
        f"The log-probabilities of {name} are typically {measured.distance:.3g} from ours, "
        f"and {answer['dtype']} explains up to {measured.allowed:.3g}."
    )
    result["checked"].append(f"{title}'s log-probabilities")


# By engine, a function that makes its check from --engine-path and --engine-timeout. The check is
# made before any output is read, so that a wrong path is refused at once.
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
