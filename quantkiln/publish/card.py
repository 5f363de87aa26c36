"""The model card. It says what the manifest and the files show, and nothing else."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from rich.filesize import decimal as size

from pipeline.errors import listed
from pipeline.manifest import Manifest
from pipeline.progress import printable
from pipeline.recipe_file import RECIPE
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import typed
from quantkiln.quality import HEADER, meaning, score_rows
from quantkiln.ranking import figures
from quantkiln.show import markdown, markdown_table
from stages.data.shipped import MIXED
from stages.engines import ENGINES
from stages.engines.verdict import loaders
from stages.models.manifests import recorded

INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SHIPPED = "quantkiln's held-out, model-written text"
_INPUT_KEYS = ("model.path", "model.adapter", "data.path", "evaluate.path", "evaluate.reference")


@dataclass(frozen=True)
class Origin:
    base_model: str | None
    metadata: Mapping[str, Any]  # those of `INHERITED` that the source's card has
    notices: list[str]  # files of the package


def model_card(manifest: Manifest, origin: Origin, layers: Mapping[str, str]) -> bytes:
    """`layers` says what is quantized, and how."""
    facts, scores, done = manifest.checkpoints["."], figures(manifest), recorded(manifest.checkpoints["."])
    relation: dict[str, Any] = {"base_model_relation": "quantized"} if layers else {}
    if done.adapters:
        relation = {"base_model_relation": "finetune"}
    tags = ["quantkiln", facts["format"].replace("_", "-")]
    data = ModelCardData(base_model=origin.base_model, tags=tags, **origin.metadata, **relation)
    source = markdown(origin.base_model or flattened(manifest.config).get("model.path") or "a generated model")
    bits = f", {scores['bits_per_weight']:.2f} bits for each weight" if scores["bits_per_weight"] else ""
    rows = [
        *(["Merged adapter", adapter] for adapter in done.adapters),
        *([["Weights", f"{done.transform}, so adapters made for the source do not fit"]] if done.transform else []),
        *([["Left out", "all but the language model"]] if done.left_out else []),
        ["Format", facts["format"]],
        ["Scheme", "; ".join(f"{name} ({what})" for name, what in layers.items()) or "float"],
        ["Size", size(scores["bytes"] or 0) + bits],
    ]
    sections = {
        "Accuracy": "\n\n".join(_accuracy(manifest, scores)),
        "Serving": manifest.commands and "\n\n".join(_serving(manifest)),
        "Warnings of the run": "\n".join(f"- {markdown(each)}" for each in manifest.warnings),
        "Making it again": "\n\n".join(_again(manifest)),
        "Licence": origin.notices and f"The source's terms apply: see {markdown(listed(origin.notices, 'and'))}.",
    }
    parts = [f"# {source}, {'quantized' if layers else 'converted'} by quantkiln", markdown_table(["", ""], rows)]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n")).encode()


def _accuracy(manifest: Manifest, scores: Mapping[str, Any]) -> Iterator[str]:
    if scores["kl"] is None:
        yield "The run that made this checkpoint did not measure it."
        return
    metrics, keys = manifest.metrics, flattened(manifest.config)
    yield markdown_table(HEADER, score_rows(scores))
    yield markdown(meaning(scores))
    paths = keys.get("evaluate.path") or MIXED
    names = [_SHIPPED if each == MIXED else markdown(each) for each in (paths if isinstance(paths, list) else [paths])]
    yield (
        f"Measured against {markdown(keys.get('evaluate.reference') or 'the float source')} on {metrics['tokens']:,} "
        f"tokens of {listed(names, 'and')}. Of a chat, only the assistant's tokens count. KL is the divergence in nats "
        "for each token, ± one standard error, and top-1 is how often both models like the same next token best. "
        "quantkiln ran both models itself, in float32, with weights, activations and the KV cache rounded as they are "
        "served. No engine took part."
    )


def _serving(manifest: Manifest) -> Iterator[str]:
    yield "In the folder of these files:"
    yield "\n".join(map(_code, manifest.commands))
    verdicts = manifest.checkpoints["."]["engines"]
    if titles := [ENGINES[name].title for name in loaders(verdicts)]:
        yield f"Such files are known to load in {listed(titles, 'and')}. These very ones were not tried there."
    yield from (markdown(reason) for verdict in verdicts.values() for reason in verdict["reasons"][:1])


def _again(manifest: Manifest) -> Iterator[str]:
    keys = flattened(manifest.config)
    given = {key: value for key in _INPUT_KEYS if (value := keys.get(key))}
    places = [f"{key}={typed(value) if isinstance(value, list) else value}" for key, value in given.items()]
    yield "Put in the inputs' places on your machine. The second command also compares the bytes."
    yield "\n".join(
        _code(shlex.join([*words, *places]))
        for words in (["run", f"recipe={RECIPE}", "output=../again"], ["quantkiln", "replay", "."])
    )
    yield "quantkiln.json has each input's digest, and the versions and the machine that the bytes can depend on."


def _code(command: str) -> str:
    """An indented block, which no text within can end."""
    return "    " + " ".join(printable(command).splitlines())
