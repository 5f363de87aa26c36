"""The model card. It says what the manifest and the files show, and nothing else."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from rich.filesize import decimal as size

from pipeline.errors import listed
from pipeline.manifest import NAME, Manifest
from pipeline.progress import printable
from pipeline.recipe_file import RECIPE
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import typed
from quantkiln.publish.contents import TOWER_TENSOR, Contents
from quantkiln.quality import HEADER, meaning, score_rows
from quantkiln.ranking import figures
from quantkiln.show import markdown, markdown_table
from stages.data.amount import FEWEST_WRITTEN_SAMPLES
from stages.data.shipped import MIXED
from stages.engines import ENGINES
from stages.engines.verdict import loaders
from stages.formats.gguf.publishing import MODELFILE, is_tower
from stages.models.manifests import recorded

_SHIPPED, _HELD_OUT = "quantkiln's model-written text", "quantkiln's held-out, model-written text"
_INPUT_KEYS = (
    "model.path",
    "model.adapter",
    "data.path",
    "evaluate.path",
    "evaluate.reference",
    "quant.imatrix",
    "quant.like",
)


def model_card(contents: Contents, repo: str | None) -> bytes:
    manifest, scores = contents.manifest, figures(contents.manifest)
    bits = f", {scores['bits_per_weight']:.2f} bits for each weight" if scores["bits_per_weight"] else ""
    rows = [
        *changes(contents),
        ["Format", " ".join(filter(None, [manifest.checkpoints["."]["format"], contents.label]))],
        ["Scheme", scheme(contents)],
        ["Size", size(scores["bytes"] or 0) + bits],
    ]
    accuracy = ["The run that made this checkpoint did not measure it."]
    if scores["kl"] is not None:
        accuracy = [markdown_table(HEADER, score_rows(scores)), markdown(meaning(scores)), method(manifest)]
    sections = {
        "": [markdown_table(["", ""], rows)],
        "Accuracy": accuracy,
        "Serving": [*serving(contents, repo), *verdicts([contents])],
        "Making it again": again(manifest, RECIPE, ".", "The second command also compares the bytes."),
    }
    return card([contents], sections)


def card(points: Sequence[Contents], sections: Mapping[str, Iterable[str]]) -> bytes:
    """`sections` has paragraphs by title. What all cards say comes before and after them."""
    first, is_quantized = points[0], any(each.layers for each in points)
    relation = (
        "finetune" if recorded(first.manifest.checkpoints["."]).adapters else "quantized" if is_quantized else None
    )
    formats = dict.fromkeys(each.manifest.checkpoints["."]["format"].replace("_", "-") for each in points)
    own: dict[str, Any] = {"tags": ["quantkiln", *formats], "base_model_relation": relation}
    data = ModelCardData(base_model=first.base_model, **own, **first.metadata)
    warnings = dict.fromkeys(f"- {markdown(text)}" for each in points for text in each.manifest.warnings)
    terms = f"The source's terms apply: see {markdown(listed(first.notices, 'and'))}." if first.notices else ""
    parts = [f"# {markdown(first.name)}, {'quantized' if is_quantized else 'converted'} by quantkiln"]
    for title, paragraphs in {**sections, "Warnings of the run": ["\n".join(warnings)], "Licence": [terms]}.items():
        if text := "\n\n".join(paragraphs):
            parts += [f"## {title}", text] if title else [text]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n")).encode()


def changes(contents: Contents) -> Iterator[list[str]]:
    """What its source's name and its type do not tell."""
    done = recorded(contents.manifest.checkpoints["."])
    yield from (["Merged adapter", adapter] for adapter in done.adapters)
    yield from [["Weights", f"{done.transform}, so adapters made for the source do not fit"]] if done.transform else []
    had_tower = any(map(is_tower, contents.manifest.files)) or any(map(TOWER_TENSOR.search, done.left_out))
    if done.rotation == "stream" and had_tower:
        yield ["Pictures", "no mmproj file of the unrotated model fits these weights"]
    if contents.label and (done.budgeted or done.rules):
        yield ["Types", f"chosen by {'a budget' if done.budgeted else 'rules'}, and not as in llama.cpp's mix"]
    keys = flattened(contents.manifest.config)
    if done.like:
        yield ["Types", f"as in {keys.get('quant.like') or 'another file'}"]
    if done.solved and keys.get("quant.effort", "round") != "round":  # in this run, and not in an earlier one
        samples, texts = done.samples or keys.get("data.samples"), _texts(keys.get("data.path"), _SHIPPED)
        if _SHIPPED in texts and done.samples and done.samples > FEWEST_WRITTEN_SAMPLES:
            texts += ", with variations of it where it runs out"
        yield ["Calibration", f"up to {samples} samples of {texts}, solved with effort {keys['quant.effort']}"]
    if done.imatrix:
        yield ["Calibration", f"rounded by the importance matrix {keys.get('quant.imatrix') or 'of an earlier run'}"]
    yield from [["Left out", "all but the language model"]] if done.left_out else []


def scheme(contents: Contents) -> str:
    return "; ".join(f"{name} ({what})" for name, what in contents.layers.items()) or "float"


def _texts(paths: object, shipped: str) -> str:
    names = paths if isinstance(paths, list) else [paths or MIXED]
    return listed((shipped if each == MIXED else each for each in names), "and")


def method(manifest: Manifest) -> str:
    keys, error = flattened(manifest.config), "" if figures(manifest)["kl_error"] is None else " ± one standard error,"
    return (
        f"Measured against {markdown(keys.get('evaluate.reference') or 'the float source')} on "
        f"{manifest.metrics['tokens']:,} tokens of {markdown(_texts(keys.get('evaluate.path'), _HELD_OUT))}. "
        "Of a chat, only the assistant's tokens count. "
        f"KL is the divergence in nats for each token,{error} and lower is better. Top-1 is how "
        "often both models like the same next token best. quantkiln ran both models itself, in float32, with weights, "
        "activations and the KV cache rounded as they are served. No engine took part."
    )


def serving(contents: Contents, repo: str | None, folder: str = "the folder of these files") -> Iterator[str]:
    commands, loading = list(contents.manifest.commands), loaders(contents.manifest.checkpoints["."]["engines"])
    modelfile = next((name for name in contents.written if name.endswith(MODELFILE) and "ollama" in loading), None)
    if modelfile:
        own = re.sub(r"[^a-z0-9._-]", "", contents.name.lower())[:80].strip("._-") or "model"
        commands = [each for each in commands if not each.startswith("ollama")]
        commands += [f"ollama create {own} --file {modelfile}", f"ollama run {own}"]
    yield from [f"In {folder}:", code(commands)] if commands else []
    if repo and contents.label:
        yield "Or have the engine download the file:"
        has_tag = bool(modelfile) and "-" not in contents.label  # Ollama takes only a plain type for one
        yield code(
            [f"llama-server -hf {repo}:{contents.label}", *[f"ollama run hf.co/{repo}:{contents.label}"] * has_tag]
        )


def verdicts(points: Sequence[Contents]) -> Iterator[str]:
    every = [each.manifest.checkpoints["."]["engines"] for each in points]
    if titles := [ENGINES[name].title for name in loaders(every[0]) if all(name in loaders(each) for each in every)]:
        yield f"Such files are known to load in {listed(titles, 'and')}. These very ones were not tried there."
    reasons = (reason for each in every for verdict in each.values() for reason in verdict["reasons"][:1])
    yield from map(markdown, dict.fromkeys(reasons))


def inputs(manifest: Manifest) -> list[str]:
    keys = flattened(manifest.config)
    return [f"{key}={_as_typed(value)}" for key in _INPUT_KEYS if (value := keys.get(key))]


def again(manifest: Manifest, recipe: str, replayed: str, what: str) -> Iterator[str]:
    yield f"{what} Where an input is a file or a folder, give its place on your machine."
    commands = ["run", f"recipe={recipe}", "output=../again"], ["quantkiln", "replay", replayed]
    yield code(shlex.join([*words, *inputs(manifest)]) for words in commands)
    manifest_file = Path(recipe).with_name(NAME)
    yield f"{markdown(str(manifest_file))} has each input's digest, and the versions that the bytes can depend on."


def _as_typed(value: object) -> object:
    if not isinstance(value, list):
        return value
    return f"[{','.join(value)}]" if all(re.fullmatch(r"[\w./-]+", each) for each in value) else typed(value)


def code(commands: Iterable[str]) -> str:
    """An indented block, which no text within can end."""
    return "\n".join("    " + " ".join(printable(command).splitlines()) for command in commands)
