"""The model card. It says what the manifest and the files show, and nothing else."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from rich.filesize import decimal as size

from pipeline.errors import listed
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from pipeline.recipe_file import RECIPE
from quantkiln.asking import tally
from quantkiln.asking.kept import how_asked
from quantkiln.comparing.ranking import figures
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import typed
from quantkiln.publish.contents import Contents
from quantkiln.publish.marked_part import marked
from quantkiln.publish.serving import library_of, serving, verdicts
from quantkiln.showing.checkpoints import experts_apart
from quantkiln.showing.markdown import (
    Markup,
    markdown,
    markdown_code,
    markdown_link,
    markdown_table,
)
from quantkiln.showing.scores import header, meaning, reference_of, score_rows
from stages.data.calibration import VARIED
from stages.data.shipped import MIXED
from stages.formats.gguf.publishing import is_tower
from stages.models.manifests import recorded
from stages.models.provenance import BLIND
from stages.passes.scores import Score
from stages.sources.companions import IMATRIX

_SHIPPED, _HELD_OUT = "quantkiln's model-written text", "quantkiln's held-out, model-written text"
_INPUT_KEYS = (
    "model.path",
    "model.adapter",
    "data.path",
    "evaluate.path",
    "evaluate.reference",
    "evaluate.adapter",
    "quant.imatrix",
    "quant.like",
)


def model_card(contents: Contents, repo: str | None) -> bytes:
    manifest, scores = contents.manifest, figures(contents.manifest)
    bits = (
        f", {scores['bits_per_weight']:.2f} bits for each weight"
        if scores["bits_per_weight"]
        else ""
    )
    rows = [
        *changes(contents),
        ["Format", " ".join(filter(None, [manifest.checkpoints["."]["format"], contents.label]))],
        ["Scheme", scheme(contents)],
        ["Size", size(scores["bytes"] or 0) + bits],
    ]
    if contents.traits.expert_bytes:
        rows.append(["Experts", experts_apart(contents.traits.expert_bytes, scores["bytes"])])
    weights = [name for name in contents.copied if name.endswith(TENSOR_FILES)]
    rows.append(["Files", Markup(", ".join(map(markdown_link, weights)))])
    accuracy = ["The run that made this checkpoint did not measure it."]
    if score := contents.score:
        accuracy = [
            markdown_table(header(score), score_rows(score)),
            markdown(meaning(score)),
            method(score),
        ]
    sections = {
        "": [markdown_table(["", ""], rows)],
        "Accuracy": accuracy,
        "Answers": answers({contents.name: contents}),
        "Serving": [*serving(contents, repo, [contents]), *verdicts([contents])],
        "Prompts": prompts(contents),
        "Making it again": again(
            manifest, RECIPE, ".", "The second command also compares the bytes."
        ),
    }
    return card({contents.name: contents}, sections)


def card(points: Mapping[str, Contents], sections: Mapping[str, Iterable[str]]) -> bytes:
    """`points` are by the name that a reader knows them by, and `sections` has paragraphs by title."""
    first = next(iter(points.values()))
    is_quantized = any(point.traits.layers for point in points.values())
    relation = "quantized" if is_quantized else None
    if recorded(first.manifest.checkpoints["."]).adapters:
        relation = "finetune"
    formats = [
        point.manifest.checkpoints["."]["format"].replace("_", "-") for point in points.values()
    ]
    ours: dict[str, Any] = {
        "tags": ["quantkiln", *dict.fromkeys(formats)],
        "base_model_relation": relation,
    }
    data = ModelCardData(
        base_model=first.base_model, library_name=library_of(first), **ours, **first.metadata
    )
    title = f"# {markdown(first.name)}, {'quantized' if is_quantized else 'converted'} by quantkiln"

    sections = {**sections, "Warnings of the run": ["\n".join(_warnings(points))]}
    if first.notices:
        sections["Licence"] = [
            f"The source's terms apply: see {markdown(listed(first.notices, 'and'))}."
        ]
    parts = []
    for heading, paragraphs in sections.items():
        if text := "\n\n".join(paragraphs):
            parts.append(f"## {heading}\n\n{text}" if heading else text)
    body = marked("\n\n".join(parts))
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n{title}\n\n{body}\n")).encode()


def _warnings(points: Mapping[str, Contents]) -> Iterator[str]:
    """Each once, with the points that have it unless all do."""
    names = defaultdict(list)
    for name, point in points.items():
        for warning in dict.fromkeys(point.manifest.warnings):
            names[warning].append(name)
    for warning, concerned in names.items():
        whose = (
            ""
            if len(concerned) == len(points)
            else f"{listed(concerned, 'and', limit=len(points))}: "
        )
        yield f"- {markdown(whose + warning)}"


def answers(points: Mapping[str, Contents]) -> Iterator[str]:
    """What `quantkiln ask` has counted."""
    summaries = {name: summary for name, point in points.items() if (summary := point.answers)}
    if summaries:
        rows = [[name, *summary.tally.cells()] for name, summary in summaries.items()]
        yield markdown_table(["", *tally.HEADER], rows)
        yield markdown(" ".join(how_asked(summaries)))


def prompts(contents: Contents) -> Iterator[str]:
    traits = contents.traits
    yield f"The model's context is {traits.positions:,} tokens."
    if traits.prompt_format:
        yield "Its chat template lays out a question like this:"
        yield markdown_code(traits.prompt_format.splitlines())


def changes(contents: Contents) -> Iterator[list[str]]:
    """What its source's name and its type do not tell."""
    done = recorded(contents.manifest.checkpoints["."])
    yield from (["Merged adapter", adapter] for adapter in done.adapters)
    yield from (["Changed", step] for step in done.steps)
    yield from (
        [["Weights", f"{done.transform}, so adapters made for the source do not fit"]]
        if done.transform
        else []
    )
    if done.dequantized:
        yield ["Weights", "made from weights that were quantized before"]
    had_tower = any(map(is_tower, contents.manifest.files)) or done.is_blind
    if done.rotation == "stream" and had_tower:
        yield ["Pictures", "no mmproj file of the unrotated model fits these weights"]
    if contents.label and (done.budgeted or done.rules):
        yield [
            "Types",
            f"chosen by {'a budget' if done.budgeted else 'rules'}, and not as in llama.cpp's mix",
        ]
    keys = flattened(contents.manifest.config)
    if done.like:
        yield ["Types", f"as in {keys.get('quant.like') or 'another file'}"]
    if done.texts:
        yield ["Calibration", _calibration(contents.manifest)]
    elif IMATRIX in contents.copied.values():
        yield ["Importance matrix", f"measured on {_texts(keys.get('data.path'), _SHIPPED)}"]
    if done.imatrix:
        yield [
            "Calibration",
            f"rounded by the importance matrix {keys.get('quant.imatrix') or 'of an earlier run'}",
        ]
    if done.is_blind:
        yield ["Left out", f"all but the language model, so {BLIND}"]
    elif done.left_out:
        yield [
            "Left out",
            "what the format has no place for, such as layers that draft tokens or hear",
        ]


def scheme(contents: Contents) -> str:
    return "; ".join(f"{name} ({what})" for name, what in contents.traits.layers.items()) or "float"


def _calibration(manifest: Manifest) -> str:
    done, effort = (
        recorded(manifest.checkpoints["."]),
        flattened(manifest.config).get("quant.effort", "round"),
    )
    texts = _texts(done.texts, _SHIPPED)
    if VARIED in manifest.notes:
        texts += f", with variations {listed(manifest.notes[VARIED], 'and')}"
    if done.samples:
        texts = f"up to {done.samples} samples of {texts}"
    if done.pictures:
        texts += f", and up to {done.pictures} chats with pictures"
    is_solved_here = done.solved and effort != "round"  # and not by an earlier run
    return f"{texts}, solved with effort {effort}" if is_solved_here else texts


def _texts(paths: object, shipped: str) -> str:
    names = paths if isinstance(paths, list | tuple) else [paths or MIXED]
    return listed((shipped if each == MIXED else each for each in names), "and")


def method(score: Score) -> str:
    error = "" if score.figures["kl_error"] is None else " ± one standard error,"
    is_plain = score.against.is_original and not score.against.name
    return (
        f"Measured against {'the float source' if is_plain else markdown(reference_of(score))}, on "
        f"{score.text.tokens:,} tokens of {markdown(_texts(score.text.names, _HELD_OUT))}. "
        "Of a chat, only the assistant's tokens count. "
        f"KL is the divergence in nats for each token,{error} and lower is better. Top-1 is how "
        "often both models like the same next token best. quantkiln ran both models itself, in float32, with weights, "
        "activations and the KV cache rounded as they are served. No engine took part."
    )


def inputs(manifest: Manifest) -> list[str]:
    keys = flattened(manifest.config)
    return [f"{key}={_as_typed(value)}" for key in _INPUT_KEYS if (value := keys.get(key))]


def again(manifest: Manifest, recipe: str, replayed: str, what: str) -> Iterator[str]:
    yield f"{what} Where an input is a file or a folder, give its place on your machine."
    commands = ["run", f"recipe={recipe}", "output=../again"], ["quantkiln", "replay", replayed]
    yield markdown_code(shlex.join([*words, *inputs(manifest)]) for words in commands)
    manifest_file = Path(recipe).with_name(NAME).as_posix()
    yield f"{markdown(manifest_file)} has each input's digest, and the versions that the bytes can depend on."


def _as_typed(value: object) -> object:
    if not isinstance(value, list):
        return value
    return (
        f"[{','.join(value)}]"
        if all(re.fullmatch(r"[\w./-]+", each) for each in value)
        else typed(value)
    )
