"""The model card. It says what the manifest and the files show, and nothing else."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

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

_SHIPPED = "quantkiln's model-written text"
_HELD_OUT = "quantkiln's held-out, model-written text"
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
    """Writes the card of one checkpoint."""
    overview = markdown_table(["", ""], _overview_rows(contents))
    accuracy = ["The run that made this checkpoint did not measure it."]
    if score := contents.score:
        accuracy = [
            markdown_table(header(score), score_rows(score)),
            markdown(meaning(score)),
            method(score),
        ]
    introduction = "The second command also compares the bytes."
    sections = {
        "": [overview],
        "Accuracy": accuracy,
        "Answers": answers({contents.name: contents}),
        "Serving": [*serving(contents, repo, [contents]), *verdicts([contents])],
        "Prompts": prompts(contents),
        "Making it again": again(contents.manifest, RECIPE, ".", introduction),
    }
    return card({contents.name: contents}, sections)


def _overview_rows(contents: Contents) -> list[list[str]]:
    run = figures(contents.manifest)
    format_text = contents.format_name
    if contents.label:
        format_text += f" {contents.label}"
    size_text = size(run["bytes"] or 0)
    if run["bits_per_weight"]:
        size_text += f", {run['bits_per_weight']:.2f} bits for each weight"
    rows = [
        *changes(contents),
        ["Format", format_text],
        ["Scheme", scheme(contents)],
        ["Size", size_text],
    ]
    if contents.traits.expert_bytes:
        rows.append(["Experts", experts_apart(contents.traits.expert_bytes, run["bytes"])])
    weights = [name for name in contents.copied if name.endswith(TENSOR_FILES)]
    rows.append(["Files", Markup(", ".join(map(markdown_link, weights)))])
    return rows


def card(points: Mapping[str, Contents], sections: Mapping[str, Iterable[str]]) -> bytes:
    """Puts a card together: the Hub's metadata, a title, the sections, warnings and the licence.

    `points` are by the name that a reader knows them by, and `sections` has paragraphs by heading.
    """
    first = next(iter(points.values()))
    is_quantized = any(point.traits.layers for point in points.values())
    metadata = _hub_metadata(list(points.values()), is_quantized)
    verb = "quantized" if is_quantized else "converted"
    title = f"# {markdown(first.name)}, {verb} by quantkiln"

    sections = {**sections, "Warnings of the run": ["\n".join(_warnings(points))]}
    if first.notices:
        notices = markdown(listed(first.notices, "and"))
        sections["Licence"] = [f"The source's terms apply: see {notices}."]
    parts = []
    for heading, paragraphs in sections.items():
        if text := "\n\n".join(paragraphs):
            parts.append(f"## {heading}\n\n{text}" if heading else text)
    body = marked("\n\n".join(parts))
    return str(ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{title}\n\n{body}\n")).encode()


def _hub_metadata(points: list[Contents], is_quantized: bool) -> ModelCardData:
    first = points[0]
    relation = None
    if recorded(first.manifest.checkpoints["."]).adapters:
        relation = "finetune"
    elif is_quantized:
        relation = "quantized"
    formats = [point.format_name.replace("_", "-") for point in points]
    return ModelCardData(
        base_model=first.base_model,
        library_name=library_of(first),
        tags=["quantkiln", *dict.fromkeys(formats)],
        base_model_relation=relation,
        **first.metadata,
    )


def _warnings(points: Mapping[str, Contents]) -> Iterator[str]:
    """Yields each warning once, with the points that have it unless all do."""
    names = defaultdict(list)
    for name, point in points.items():
        for warning in dict.fromkeys(point.manifest.warnings):
            names[warning].append(name)
    for warning, concerned in names.items():
        whose = ""
        if len(concerned) < len(points):
            whose = f"{listed(concerned, 'and', limit=len(points))}: "
        yield f"- {markdown(whose + warning)}"


def answers(points: Mapping[str, Contents]) -> Iterator[str]:
    """Yields the paragraphs on what `quantkiln ask` has counted, if it has asked any point."""
    summaries = {}
    for name, point in points.items():
        if summary := point.answers:
            summaries[name] = summary
    if summaries:
        rows = [[name, *summary.tally.cells()] for name, summary in summaries.items()]
        yield markdown_table(["", *tally.HEADER], rows)
        yield markdown(" ".join(how_asked(summaries)))


def prompts(contents: Contents) -> Iterator[str]:
    """Yields the paragraphs on the model's context and its chat template."""
    traits = contents.traits
    yield f"The model's context is {traits.positions:,} tokens."
    if traits.prompt_format:
        yield "Its chat template lays out a question like this:"
        yield markdown_code(traits.prompt_format.splitlines())


def changes(contents: Contents) -> Iterator[list[str]]:
    """Yields a label and a text for each change that the source's name and the type do not tell."""
    provenance = recorded(contents.manifest.checkpoints["."])
    for adapter in provenance.adapters:
        yield ["Merged adapter", adapter]
    for step in provenance.steps:
        yield ["Changed", step]
    if provenance.transform:
        yield ["Weights", f"{provenance.transform}, so adapters made for the source do not fit"]
    if provenance.dequantized:
        yield ["Weights", "made from weights that were quantized before"]
    had_tower = any(map(is_tower, contents.manifest.files)) or provenance.is_blind
    if provenance.rotation == "stream" and had_tower:
        yield ["Pictures", "no mmproj file of the unrotated model fits these weights"]

    keys = flattened(contents.manifest.config)
    if contents.label and (provenance.budgeted or provenance.rules):
        chooser = "a budget" if provenance.budgeted else "rules"
        yield ["Types", f"chosen by {chooser}, and not as in llama.cpp's mix"]
    if provenance.like:
        yield ["Types", f"as in {keys.get('quant.like') or 'another file'}"]

    if provenance.texts:
        yield ["Calibration", _calibration(contents.manifest)]
    elif IMATRIX in contents.copied.values():
        yield ["Importance matrix", f"measured on {_texts(keys.get('data.path'), _SHIPPED)}"]
    if provenance.imatrix:
        which = keys.get("quant.imatrix") or "of an earlier run"
        yield ["Calibration", f"rounded by the importance matrix {which}"]

    if provenance.is_blind:
        yield ["Left out", f"all but the language model, so {BLIND}"]
    elif provenance.left_out:
        what = "what the format has no place for, such as layers that draft tokens or hear"
        yield ["Left out", what]


def scheme(contents: Contents) -> str:
    """Says what is quantized, and how."""
    parts = [f"{name} ({what})" for name, what in contents.traits.layers.items()]
    return "; ".join(parts) or "float"


def _calibration(manifest: Manifest) -> str:
    """Says what the model was calibrated on."""
    provenance = recorded(manifest.checkpoints["."])
    effort = flattened(manifest.config).get("quant.effort", "round")
    text = _texts(provenance.texts, _SHIPPED)
    if VARIED in manifest.notes:
        text += f", with variations {listed(manifest.notes[VARIED], 'and')}"
    if provenance.samples:
        text = f"up to {provenance.samples} samples of {text}"
    if provenance.pictures:
        text += f", and up to {provenance.pictures} chats with pictures"
    is_solved_here = provenance.solved and effort != "round"  # and not by an earlier run
    if is_solved_here:
        text += f", solved with effort {effort}"
    return text


def _texts(paths: object, shipped: str) -> str:
    """Names one text or several. `shipped` is what quantkiln's own text is called."""
    if not isinstance(paths, list | tuple):
        paths = [paths or MIXED]
    names = [shipped if path == MIXED else path for path in paths]
    return listed(names, "and")


def method(score: Score) -> str:
    """Returns the paragraph on how the score was measured."""
    error = "" if score.figures["kl_error"] is None else " ± one standard error,"
    is_plain = score.against.is_original and not score.against.name
    reference = "the float source" if is_plain else markdown(reference_of(score))
    texts = markdown(_texts(score.text.names, _HELD_OUT))
    return (
        f"Measured against {reference}, on {score.text.tokens:,} tokens of {texts}. "
        "Of a chat, only the assistant's tokens count. "
        f"KL is the divergence in nats for each token,{error} and lower is better. "
        "Top-1 is how often both models like the same next token best. "
        "quantkiln ran both models itself, in float32, with weights, "
        "activations and the KV cache rounded as they are served. No engine took part."
    )


def inputs(manifest: Manifest) -> list[str]:
    """Returns a KEY=VALUE word for each input that the job names."""
    keys = flattened(manifest.config)
    return [f"{key}={_as_typed(keys[key])}" for key in _INPUT_KEYS if keys.get(key)]


def again(manifest: Manifest, recipe: str, replayed: str, introduction: str) -> Iterator[str]:
    """Yields the paragraphs on making the files again, with `run` or with `replay`.

    `recipe` and `replayed` are the paths in the repository that those two commands take.
    """
    yield f"{introduction} Where an input is a file or a folder, give its place on your machine."
    run = ["run", f"recipe={recipe}", "output=../again", *inputs(manifest)]
    replay = ["quantkiln", "replay", replayed, *inputs(manifest)]
    yield markdown_code([shlex.join(run), shlex.join(replay)])
    manifest_file = Path(recipe).with_name(NAME).as_posix()
    yield (
        f"{markdown(manifest_file)} has each input's digest, "
        "and the versions that the bytes can depend on."
    )


def _as_typed(value: object) -> object:
    """Writes a list as an override has it, without quotes if none of its items needs them."""
    if not isinstance(value, list):
        return value
    if all(re.fullmatch(r"[\w./-]+", item) for item in value):
        return f"[{','.join(value)}]"
    return typed(value)
