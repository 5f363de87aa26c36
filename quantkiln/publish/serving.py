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


def library_of(contents: Contents) -> str:
    """In the Hub's words. It decides which ways to use the model the Hub's page shows."""
    format = contents.manifest.checkpoints["."]["format"]
    usual = "transformers" if "transformers" in loaders(_verdicts_on(contents)) else "vllm"
    return {"gguf": "gguf", "mlx": "mlx", "trtllm": "tensorrt"}.get(format, usual)


def serving(
    contents: Contents,
    repo: str | None,
    points: Sequence[Contents],
    folder: str = "the folder of these files",
) -> Iterator[str]:
    """`points` are all that the repository holds."""
    commands, has_ollama = (
        list(contents.manifest.commands),
        "ollama" in loaders(_verdicts_on(contents)),
    )
    if has_ollama:
        modelfile = next(name for name in contents.written if name.endswith(MODELFILE))
        name = re.sub(r"[^a-z0-9._-]", "", contents.name.lower())[:80].strip("._-") or "model"
        commands = [command for command in commands if not command.startswith("ollama")]
        commands += [f"ollama create {name} --file {modelfile}", f"ollama run {name}"]
    context = budgeted_context(points)
    if commands:
        yield from (f"In {folder}:", markdown_code(_with_context(commands, context)))
    if repo and contents.label:
        downloads = _downloads(contents, repo, [point.models[0] for point in points], has_ollama)
        yield from (
            "Or have the engine download the file:",
            markdown_code(_with_context(downloads, context)),
        )


def budgeted_context(points: Sequence[Contents]) -> int | None:
    """The longest that a budget has left room for. The card's advice and commands are for that one."""
    contexts = [recorded(point.manifest.checkpoints["."]).context for point in points]
    return max(filter(None, contexts), default=None)


def _with_context(commands: Iterable[str], context: int | None) -> Iterator[str]:
    for command in commands:
        lacks_it = context and command.startswith("llama-server") and "--ctx-size" not in command
        yield f"{command} --ctx-size {context}" if lacks_it else command


def _downloads(
    contents: Contents, repo: str, models: Sequence[str], has_ollama: bool
) -> Iterator[str]:
    """By its type where no other file's name holds that, and otherwise by its name."""
    label, file = str(contents.label), contents.models[0]
    is_unique = is_found_by(label, file, models)
    source = f"-hf {repo}:{label}" if is_unique else f"--hf-repo {repo} --hf-file {file}"
    yield with_flags(f"llama-server {source}", _verdicts_on(contents).get("llama_cpp", {}))
    if has_ollama and len(contents.models) == 1:  # it downloads no split file
        is_plain_type = "-" not in label
        yield f"ollama run hf.co/{repo}:{label if is_unique and is_plain_type else file}"


def verdicts(points: Sequence[Contents]) -> Iterator[str]:
    every = [_verdicts_on(point) for point in points]
    exact: list[str] = []
    departing: list[str] = []
    for name in loaders(every[0]):
        if all(name in loaders(verdicts) for verdicts in every):
            strictest = max(
                (verdicts[name] for verdicts in every), key=lambda verdict: "needs" in verdict
            )
            departs = any(name in answering(verdicts, DEPARTS) for verdicts in every)
            (departing if departs else exact).append(title_of(name, strictest))
    if exact:
        yield f"Such files are known to load in {listed(exact, 'and')}."
    if departing:
        yield f"In {listed(departing, 'and')}, such files load and depart from the model, as is said below."
    if (exact or departing) and not any(point.answers for point in points):
        yield "These very ones were not tried in an engine."
    elif (exact or departing) and not all(point.answers for point in points):
        yield "Only those in the table of answers were tried in an engine."
    reasons = (
        reason
        for verdicts in every
        for verdict in verdicts.values()
        for reason in main_reasons(verdict)
    )
    yield from map(markdown, dict.fromkeys(reasons))


def _verdicts_on(contents: Contents) -> Verdicts:
    verdicts: Verdicts = contents.manifest.checkpoints["."]["engines"]
    return verdicts
