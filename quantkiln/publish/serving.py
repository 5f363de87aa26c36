"""What a card says of engines: the commands that serve its files, and which engines load them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from pipeline.errors import listed
from quantkiln.publish.contents import Contents
from quantkiln.showing.markdown import markdown, markdown_code
from stages.engines.verdict import (
    DEPARTS,
    Verdicts,
    answering,
    loaders,
    main_reasons,
    title_of,
    with_flags,
)
from stages.formats.gguf.modelfile import MODELFILE
from stages.formats.gguf.publishing import is_found_by
from stages.models.manifests import recorded

_LIBRARIES = {"gguf": "gguf", "mlx": "mlx", "trtllm": "tensorrt"}  # the Hub's name for each format
_OLLAMA_NAME_CHARACTERS = 80


def library_of(contents: Contents) -> str:
    """Returns the card's library_name, by which the Hub's page shows ways to use the model."""
    if contents.format_name in _LIBRARIES:
        return _LIBRARIES[contents.format_name]
    return "transformers" if "transformers" in loaders(_verdicts_on(contents)) else "vllm"


def serving(
    contents: Contents,
    repo: str | None,
    points: Sequence[Contents],
    folder: str = "the folder of these files",
) -> Iterator[str]:
    """Yields the paragraphs on how to serve one point. `points` are all in the repository."""
    commands = list(contents.manifest.commands)
    has_ollama = "ollama" in loaders(_verdicts_on(contents))
    if has_ollama:
        commands = [command for command in commands if not command.startswith("ollama")]
        commands += _ollama_commands(contents)
    context = budgeted_context(points)
    if commands:
        yield f"In {folder}:"
        yield markdown_code(_with_context(commands, context))
    if repo and contents.label:
        downloads = _downloads(contents, repo, [point.models[0] for point in points], has_ollama)
        yield "Or have the engine download the file:"
        yield markdown_code(_with_context(downloads, context))


def _ollama_commands(contents: Contents) -> list[str]:
    modelfile = next(name for name in contents.written if name.endswith(MODELFILE))
    name = re.sub(r"[^a-z0-9._-]", "", contents.name.lower())
    name = name[:_OLLAMA_NAME_CHARACTERS].strip("._-") or "model"
    return [f"ollama create {name} --file {modelfile}", f"ollama run {name}"]


def budgeted_context(points: Sequence[Contents]) -> int | None:
    """Returns the longest context that a budget has left room for, if any has.

    The card's advice and commands are for that one.
    """
    contexts = [recorded(point.manifest.checkpoints["."]).context for point in points]
    return max(filter(None, contexts), default=None)


def _with_context(commands: Iterable[str], context: int | None) -> Iterator[str]:
    for command in commands:
        lacks_it = context and command.startswith("llama-server") and "--ctx-size" not in command
        yield f"{command} --ctx-size {context}" if lacks_it else command


def _downloads(
    contents: Contents, repo: str, models: Sequence[str], has_ollama: bool
) -> Iterator[str]:
    """Yields commands that have an engine download the point's file from the Hub.

    They name it by its type where no other file's name holds that, and otherwise by its name.
    """
    label = str(contents.label)
    file = contents.models[0]
    is_unique = is_found_by(label, file, models)
    source = f"-hf {repo}:{label}" if is_unique else f"--hf-repo {repo} --hf-file {file}"
    yield with_flags(f"llama-server {source}", _verdicts_on(contents).get("llama_cpp", {}))
    if has_ollama and len(contents.models) == 1:  # it downloads no split file
        is_plain_type = "-" not in label
        tag = label if is_unique and is_plain_type else file
        yield f"ollama run hf.co/{repo}:{tag}"


def verdicts(points: Sequence[Contents]) -> Iterator[str]:
    """Yields the paragraphs on which engines load all the points, and on what limits them."""
    by_point = [_verdicts_on(point) for point in points]
    exact, departing = _common_loaders(by_point)
    if exact:
        yield f"Such files are known to load in {listed(exact, 'and')}."
    if departing:
        yield (
            f"In {listed(departing, 'and')}, such files load and depart from the model, "
            "as is said below."
        )
    if exact or departing:
        if not any(point.answers for point in points):
            yield "These very ones were not tried in an engine."
        elif not all(point.answers for point in points):
            yield "Only those in the table of answers were tried in an engine."
    reasons: list[str] = []
    for by_engine in by_point:
        for verdict in by_engine.values():
            reasons += main_reasons(verdict)
    for reason in dict.fromkeys(reasons):
        yield markdown(reason)


def _common_loaders(by_point: Sequence[Verdicts]) -> tuple[list[str], list[str]]:
    """Returns the titles of the engines that load all points: the exact ones, and the others."""
    exact = []
    departing = []
    for name in loaders(by_point[0]):
        if not all(name in loaders(by_engine) for by_engine in by_point):
            continue
        its_verdicts = [by_engine[name] for by_engine in by_point]
        strictest = max(its_verdicts, key=lambda verdict: "needs" in verdict)
        title = title_of(name, strictest)
        if any(name in answering(by_engine, DEPARTS) for by_engine in by_point):
            departing.append(title)
        else:
            exact.append(title)
    return exact, departing


def _verdicts_on(contents: Contents) -> Verdicts:
    verdicts: Verdicts = contents.manifest.checkpoints["."]["engines"]
    return verdicts
