"""What is published of one output."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal as size

from pipeline.errors import UserError, listed, refuse
from pipeline.files import json_bytes, read_json
from pipeline.manifest import TENSOR_FILES, Manifest
from pipeline.recipe_file import RECIPE, as_yaml, recipe_text
from pipeline.store import Store
from quantkiln.asking import kept
from quantkiln.asking.kept import Summary, summary_of
from quantkiln.comparing.ranking import figures
from quantkiln.compose.keys import flattened
from quantkiln.publish.allowed import Allowed
from quantkiln.publish.copies import Copy
from quantkiln.publish.old_verdicts import judged_again
from quantkiln.publish.privacy import Privacy, model_config
from quantkiln.publish.traits import Traits
from quantkiln.showing.scores import scores_in
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source
from stages.formats.gguf.container import open_gguf
from stages.formats.gguf.modelfile import MODELFILE, hub_files, modelfile
from stages.formats.gguf.publishing import (
    NewHeader,
    is_tower,
    published_header,
    published_names,
    type_label,
    with_names,
)
from stages.load import trusted_code
from stages.models.earlier_manifests import UNPUBLISHED
from stages.models.manifests import is_package, read_manifest, recorded
from stages.models.model import model_of
from stages.passes.scores import Score
from stages.sources.cards import CARD, card_facts
from stages.sources.companions import CONFIGS, NOTICE, TOKENIZER, is_imatrix, matches

SOURCE_CARD = "README.source.md"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
HUB_FILE_LIMIT = 500 * 10**9  # bytes
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    """What the user adds to the manifest's facts."""

    base_model: str | None
    license: str | None
    name: str | None
    trust: bool


@dataclass(frozen=True)
class Contents:
    place: Path  # the output, or where it lies in a repository
    manifest: Manifest  # as it is published, but still with the output's files
    sources: dict[str, Copy]  # by the output's name for each file
    copied: dict[str, str]  # by published name: the output's name
    written: dict[str, bytes]
    name: str  # of the model
    label: str | None  # its type, if its files are named for that
    base_model: str | None
    metadata: dict[str, Any]  # those of `INHERITED` that the source's card has
    traits: Traits

    @staticmethod
    def of(folder: Path, options: Options, warn: Warn) -> Contents:
        manifest = _publishable(folder)
        privacy = Privacy(manifest)
        names, written = _public_files(folder, manifest, privacy, warn)
        public = privacy.manifest(manifest.files.keys() - {*names, CARD})
        if UNPUBLISHED in public.warnings:
            warn(
                f"{UNPUBLISHED} Add to the card those that its readers need: {' '.join(manifest.warnings)}"
            )
        if summary := summary_of(folder, manifest):
            public = replace(public, notes=public.notes | {kept.NOTE: asdict(summary)})
        facts = manifest.checkpoints["."]
        store = opened(folder, manifest, options.trust)
        public = judged_again(public, store)
        base_model = options.base_model or recorded(facts).source
        name = options.name or usual_name(public, base_model)
        sources = {
            file: Copy(folder / file, manifest.files[file])
            for file in names
            if file not in (*written, RECIPE)
        }
        label = new_name = None
        if facts["format"] == "gguf":
            first = model_of(store).files[0]
            label = label_of(first, manifest)
            in_header = options.name or _given_name(first, recorded(facts).source) or name
            if header := published_header(first, in_header, facts["parameters"]):
                sources[first.name] = replace(sources[first.name], header=header)
                public = _with_size_changed(public, first.name, header)
                new_name = in_header
        public = replace(public, config=_with_model_name(public.config, new_name))
        written[RECIPE] = _recipe(folder, public, privacy, new_name)
        return Contents(
            place=folder,
            manifest=public,
            sources=sources,
            copied={file: file for file in sources},
            written=written,
            name=name,
            label=label,
            base_model=base_model,
            metadata=card_metadata(folder, manifest, options.license),
            traits=Traits.of(store, facts["format"]),
        )

    @property
    def answers(self) -> Summary | None:
        return kept.published_summary(self.manifest)

    @property
    def score(self) -> Score | None:
        return scores_in(self.manifest.metrics).get("")

    @property
    def notices(self) -> list[str]:
        return [
            name
            for name in (*self.copied, *self.written)
            if NOTICE.fullmatch(name) or name == SOURCE_CARD
        ]

    @property
    def models(self) -> list[str]:
        """The files of weights, without a vision tower's."""
        weights = (
            name for name in self.copied if name.endswith(TENSOR_FILES) and not is_imatrix(name)
        )
        return sorted(name for name in weights if not is_tower(name))

    def named(self, label: str | None, own_folder: str = ".") -> Contents:
        """With its files named for the label, and with what is not shared with other types in `own_folder`."""
        paths = {file: copy.source for file, copy in self.sources.items()}
        names = published_names(paths, self.name, label) if label else {}
        copied = {names.get(name, name): name for name in self.copied if name != MODELFILE}
        written = {name: content for name, content in self.written.items() if name != RECIPE}
        written[Path(own_folder, RECIPE).as_posix()] = self.written[RECIPE]
        if label:
            metadata = open_gguf(paths[self.models[0]])[1]
            back = "/".join(".." for _ in Path(own_folder).parts) or "."
            written[Path(own_folder, MODELFILE).as_posix()] = modelfile(
                list(names.values()), metadata, back
            )
            written |= hub_files(metadata)
        manifest = replace(
            self.manifest, commands=[with_names(each, names) for each in self.manifest.commands]
        )
        return replace(self, manifest=manifest, copied=copied, written=written, label=label)


def opened(place: Path, manifest: Manifest, trust: bool) -> Store:
    trusted = trusted_code(manifest) if trust else {}
    return open_checkpoint(
        Source.at(place, gpu_arch=manifest.checkpoints["."].get("gpu_arch"), **trusted)
    )


def _publishable(folder: Path) -> Manifest:
    """The weights' digests are checked later, as they are copied."""
    manifest = read_manifest(folder)
    if list(manifest.checkpoints) != ["."]:
        inner = (
            f" Name one of its folders: {listed(manifest.checkpoints)}."
            if manifest.checkpoints
            else ""
        )
        raise UserError(f"{folder} is not one checkpoint.{inner}")
    if is_package(manifest):
        raise UserError(
            f"{folder} is a package already. Upload it, or package the output that it was made from."
        )
    refuse(
        f"{folder} missed its bound, so it is not fit to publish. {failure}"
        for failure in manifest.failures
    )
    weights = [name for name in manifest.files if name.endswith(TENSOR_FILES)]
    refuse(
        f"{folder / name} is past the Hub's limit of {size(HUB_FILE_LIMIT)}. Split it with export.max_shard_gb=200."
        for name in weights
        if manifest.files[name].size > HUB_FILE_LIMIT
    )
    refuse(
        f"In {folder}, {damage} Run the recipe again."
        for damage in manifest.damage(folder, unread=weights)
    )
    return manifest


def label_of(file: Path, manifest: Manifest) -> str:
    """A budget's choice is none of llama.cpp's mixes, so it goes by its bits for each weight too."""
    is_budgeted = recorded(manifest.checkpoints["."]).budgeted
    return (f"{figures(manifest)['bits_per_weight']:.2f}bpw-" if is_budgeted else "") + type_label(
        file
    )


def usual_name(public: Manifest, base_model: str | None) -> str:
    source = base_model or flattened(public.config).get("model.path") or "model"
    name = recorded(public.checkpoints["."]).model_name(str(source).removesuffix(".gguf"))
    return re.sub(r"[^\w.-]+", "-", name or "").strip(".-") or "model"


def _given_name(file: Path, source: str | None) -> str | None:
    """That of the model in a GGUF file, unless it is only its base's, or only tells llama.cpp of its tokenizer."""
    name: str | None = open_gguf(file)[1].get("general.name")
    return None if name in ("Phi-3", source and source.rpartition("/")[2]) else name


def _with_size_changed(manifest: Manifest, name: str, header: NewHeader) -> Manifest:
    """So that the card has the size that is published."""
    record = manifest.files[name]
    published = replace(record, size=record.size - header.replaced + len(header.content))
    return replace(manifest, files=manifest.files | {name: published})


def _with_model_name(config: Any, name: str | None) -> Any:
    """So that the job writes the header that the package has."""
    if not (name and isinstance(config, dict)):
        return config
    inner = {key: _with_model_name(value, name) for key, value in config.items()}
    return inner | {"model_name": name} if config.get("_target_") == "stages.GgufFile" else inner


def _recipe(folder: Path, public: Manifest, privacy: Privacy, model_name: str | None) -> bytes:
    """That of the job, unless the output has one of its own, with what a budget chose."""
    if RECIPE not in public.files:
        return recipe_text(public.config, "What made this checkpoint.")
    text = (folder / RECIPE).read_text("utf-8")
    recipe = _with_model_name(privacy.config(yaml.safe_load(text)), model_name)
    if privacy.revision:
        recipe["model"]["revision"] = privacy.revision
    return as_yaml(recipe, text.partition("\n")[0].removeprefix("# "))


def card_metadata(folder: Path, manifest: Manifest, license: str | None) -> dict[str, Any]:
    done = recorded(manifest.checkpoints["."])
    card = done.card or (card_facts(folder / CARD) if CARD in manifest.files else {})
    metadata = {key: card[key] for key in INHERITED if key in card} | (
        {"license": license} if license else {}
    )
    return metadata | (
        {"pipeline_tag": "text-generation"} if done.is_blind and "pipeline_tag" in metadata else {}
    )


def _public_files(
    folder: Path, manifest: Manifest, privacy: Privacy, warn: Warn
) -> tuple[list[str], dict[str, bytes]]:
    """The output's files that are published, and those that get other content or another name."""
    allowed, done = Allowed(folder, manifest), recorded(manifest.checkpoints["."])
    written: dict[str, bytes] = {}
    if linked := [name for name in allowed.files() if name in done.linked]:
        problem = f"{listed(linked, 'and')} came through links out of the model's folder"
        if any(matches(name, TOKENIZER) for name in linked):
            raise UserError(
                f"{problem}, and are not published. Copy them into that folder, and run again."
            )
        warn(f"{problem}, so they are left out. Copy in what is to be public, and run again.")
    names = [name for name in allowed.files() if name not in linked]
    code = [name for name in names if name.endswith(".py")]
    for name in names:
        if CONFIGS.fullmatch(Path(name).name):
            public = model_config(allowed.keys(name, code))
            written |= {name: json_bytes(public)} if public != read_json(folder / name) else {}
        is_searched = name.endswith(("config.json", ".py")) or NOTICE.fullmatch(name)
        if is_searched and privacy.finds_place_in(
            written.get(name) or (folder / name).read_bytes()
        ):
            raise UserError(
                f"{folder / name} holds a local path. Take it out of the source, and run again."
            )
    # The card of a model from the Hub is public already, unless it was edited in the cache.
    if done.source and CARD in manifest.files.keys() - done.linked:
        card = (folder / CARD).read_bytes()
        written |= {} if privacy.finds_place_in(card) else {SOURCE_CARD: card}
    others = [
        name
        for name in manifest.files
        if name not in (*names, *linked, *[CARD] * (SOURCE_CARD in written))
    ]
    for what, left_out in (("files", others), ("keys", allowed.dropped)):
        if left_out:
            warn(
                f"These {what} are left out, as no loader is known to need them: {listed(left_out, 'and', limit=30)}."
            )
    return names, written
