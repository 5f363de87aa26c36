"""What is published of one output."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal as size

from pipeline.errors import UserError, listed, refuse
from pipeline.files import json_bytes, read_json
from pipeline.manifest import TENSOR_FILES, Manifest
from pipeline.recipe_file import RECIPE, as_yaml, recipe_text
from pipeline.store import Store
from quantkiln.compose.keys import flattened
from quantkiln.publish.allowed import Allowed
from quantkiln.publish.old_verdicts import judged_again
from quantkiln.publish.privacy import Privacy, model_config
from quantkiln.quality import scores_in
from quantkiln.ranking import figures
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
from stages.models.kv_scales import KV
from stages.models.kv_size import KvSize
from stages.models.manifests import read_manifest, recorded
from stages.models.model import encodings_of, model_of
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
    folder: Path  # of the output
    manifest: Manifest  # as it is published, but still with the output's files
    copied: dict[str, str]  # by published name: the output's file
    written: dict[str, bytes]
    name: str  # of the model
    label: str | None  # its type, if its files are named for that
    base_model: str | None
    metadata: dict[str, Any]  # those of `INHERITED` that the source's card has
    layers: dict[str, str]  # what is quantized, and how
    kv: KvSize
    positions: int
    header: NewHeader | None  # that the first GGUF file of the model gets

    @staticmethod
    def of(folder: Path, options: Options, warn: Warn) -> Contents:
        privacy = Privacy(manifest := _publishable(folder))
        names, written = _public_files(folder, manifest, privacy, warn)
        public = privacy.manifest(manifest.files.keys() - {*names, CARD})
        if UNPUBLISHED in public.warnings:
            warn(f"{UNPUBLISHED} Add to the card those that its readers need: {' '.join(manifest.warnings)}")
        facts, trusted = manifest.checkpoints["."], trusted_code(manifest) if options.trust else {}
        store = open_checkpoint(Source.at(folder, gpu_arch=facts.get("gpu_arch"), **trusted))
        model, public = model_of(store), judged_again(public, store)
        if not (base_model := options.base_model or recorded(facts).source):
            warn("The source was a local folder, so the card has no base_model. Name its Hub id with --base-model.")
        name = options.name or _name(public, base_model)
        label = header = new_name = None
        if facts["format"] == "gguf":
            label = _label(model.files[0], manifest)
            in_header = options.name or _given_name(model.files[0], recorded(facts).source) or name
            header = published_header(model.files[0], in_header, facts["parameters"])
        if header:
            new_name, public = in_header, _with_size_changed(public, model.files[0].name, header)
        public = replace(public, config=_with_model_name(public.config, new_name))
        written[RECIPE] = _recipe(folder, public, privacy, new_name)
        return Contents(
            folder,
            public,
            {name: name for name in names if name not in written},
            written,
            name,
            label,
            base_model,
            _metadata(folder, manifest, options.license, warn),
            _layers(store),
            KvSize.of(store),
            model.positions,
            header,
        )

    @property
    def score(self) -> Score | None:
        return scores_in(self.manifest.metrics).get("")

    @property
    def notices(self) -> list[str]:
        return [name for name in (*self.copied, *self.written) if NOTICE.fullmatch(name) or name == SOURCE_CARD]

    @property
    def models(self) -> list[str]:
        """The files of weights, without a vision tower's."""
        weights = (name for name in self.copied if name.endswith(TENSOR_FILES) and not is_imatrix(name))
        return sorted(name for name in weights if not is_tower(name))

    def named(self, label: str | None, own_folder: str = ".") -> Contents:
        """With its files named for the label, and with what is not shared with other types in `own_folder`."""
        names = published_names(self.folder, self.copied, self.name, label) if label else {}
        copied = {names.get(name, name): name for name in self.copied if name != MODELFILE}
        written = {name: content for name, content in self.written.items() if name != RECIPE}
        written[Path(own_folder, RECIPE).as_posix()] = self.written[RECIPE]
        if label:
            metadata = open_gguf(self.folder / self.models[0])[1]
            back = "/".join(".." for _ in Path(own_folder).parts) or "."
            written[Path(own_folder, MODELFILE).as_posix()] = modelfile(list(names.values()), metadata, back)
            written |= hub_files(metadata)
        manifest = replace(self.manifest, commands=[with_names(each, names) for each in self.manifest.commands])
        return replace(self, manifest=manifest, copied=copied, written=written, label=label)


def _publishable(folder: Path) -> Manifest:
    """The weights' digests are checked later, as they are copied."""
    manifest = read_manifest(folder)
    if list(manifest.checkpoints) != ["."]:
        inner = f" Name one of its folders: {listed(manifest.checkpoints)}." if manifest.checkpoints else ""
        raise UserError(f"{folder} is not one checkpoint.{inner}")
    if "packaged" in manifest.notes:
        raise UserError(f"{folder} is a package already. Upload it, or package the output that it was made from.")
    refuse(f"{folder} missed its bound, so it is not fit to publish. {failure}" for failure in manifest.failures)
    weights = [name for name in manifest.files if name.endswith(TENSOR_FILES)]
    refuse(
        f"{folder / name} is past the Hub's limit of {size(HUB_FILE_LIMIT)}. Split it with export.max_shard_gb=200."
        for name in weights
        if manifest.files[name].size > HUB_FILE_LIMIT
    )
    refuse(f"In {folder}, {damage} Run the recipe again." for damage in manifest.damage(folder, unread=weights))
    return manifest


def _label(file: Path, manifest: Manifest) -> str:
    """A budget's choice is none of llama.cpp's mixes, so it goes by its bits for each weight too."""
    is_budgeted = recorded(manifest.checkpoints["."]).budgeted
    return (f"{figures(manifest)['bits_per_weight']:.2f}bpw-" if is_budgeted else "") + type_label(file)


def _name(public: Manifest, base_model: str | None) -> str:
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


def _layers(store: Store) -> dict[str, str]:
    encodings = {store[info.weight]: encoding for info, encoding in encodings_of(store).items()}  # a tied one once
    counts = Counter(map(str, encodings.values())).most_common()
    layers = {name: f"{count} {'matrix' if count == 1 else 'matrices'}" for name, count in counts}
    return layers | ({"KV cache": str(kv.grid)} if (kv := KV.get(store)) else {})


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


def _metadata(folder: Path, manifest: Manifest, license: str | None, warn: Warn) -> dict[str, Any]:
    done = recorded(manifest.checkpoints["."])
    card = done.card or (card_facts(folder / CARD) if CARD in manifest.files else {})
    metadata = {key: card[key] for key in INHERITED if key in card} | ({"license": license} if license else {})
    if "license" not in metadata:
        warn("The source's model card names no licence, so this one has none. Name it with --license.")
    return metadata | ({"pipeline_tag": "text-generation"} if done.is_blind and "pipeline_tag" in metadata else {})


def _public_files(folder: Path, manifest: Manifest, privacy: Privacy, warn: Warn) -> tuple[list[str], dict[str, bytes]]:
    """The output's files that are published, and those that get other content or another name."""
    allowed, done = Allowed(folder, manifest), recorded(manifest.checkpoints["."])
    written: dict[str, bytes] = {}
    if linked := [name for name in allowed.files() if name in done.linked]:
        problem = f"{listed(linked, 'and')} came through links out of the model's folder"
        if any(matches(name, TOKENIZER) for name in linked):
            raise UserError(f"{problem}, and are not published. Copy them into that folder, and run again.")
        warn(f"{problem}, so they are left out. Copy in what is to be public, and run again.")
    names = [name for name in allowed.files() if name not in linked]
    code = [name for name in names if name.endswith(".py")]
    for name in names:
        if CONFIGS.fullmatch(Path(name).name):
            public = model_config(allowed.keys(name, code))
            written |= {name: json_bytes(public)} if public != read_json(folder / name) else {}
        is_searched = name.endswith(("config.json", ".py")) or NOTICE.fullmatch(name)
        if is_searched and privacy.finds_place_in(written.get(name) or (folder / name).read_bytes()):
            raise UserError(f"{folder / name} holds a local path. Take it out of the source, and run again.")
    # The card of a model from the Hub is public already, unless it was edited in the cache.
    if done.source and CARD in manifest.files.keys() - done.linked:
        card = (folder / CARD).read_bytes()
        written |= {} if privacy.finds_place_in(card) else {SOURCE_CARD: card}
    others = [name for name in manifest.files if name not in (*names, *linked, *[CARD] * (SOURCE_CARD in written))]
    for what, left_out in (("files", others), ("keys", allowed.dropped)):
        if left_out:
            warn(f"These {what} are left out, as no loader is known to need them: {listed(left_out, 'and', limit=30)}.")
    return names, written
