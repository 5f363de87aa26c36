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
    """One output's files as they will be published, and all that its card says of it.

    A file is either `copied` from the output, or `written` from bytes in memory.
    """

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
        """Reads an output. Its files keep their names until `named` is called."""
        manifest = _publishable(folder)
        privacy = Privacy(manifest)
        files, written = _public_files(folder, manifest, privacy, warn)
        public = _public_manifest(folder, manifest, privacy, files, warn)
        store = opened(folder, manifest, options.trust)
        public = judged_again(public, store)

        facts = manifest.checkpoints["."]
        base_model = options.base_model or recorded(facts).source
        name = options.name or usual_name(public, base_model)
        sources = _copies(folder, manifest, files, written)
        label = None
        new_name = None  # of the model, if a GGUF file gets a new header
        if facts["format"] == "gguf":
            first = model_of(store).files[0]
            label = label_of(first, manifest)
            in_header = options.name or _given_name(first, recorded(facts).source) or name
            if header := published_header(first, in_header, facts["parameters"]):
                sources[first.name] = replace(sources[first.name], header=header)
                public = _with_new_header(public, first.name, header, in_header)
                new_name = in_header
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
    def format_name(self) -> str:
        return str(self.manifest.checkpoints["."]["format"])

    @property
    def answers(self) -> Summary | None:
        return kept.published_summary(self.manifest)

    @property
    def score(self) -> Score | None:
        return scores_in(self.manifest.metrics).get("")

    @property
    def notices(self) -> list[str]:
        """The files that state the source's terms."""
        names = [*self.copied, *self.written]
        return [name for name in names if NOTICE.fullmatch(name) or name == SOURCE_CARD]

    @property
    def models(self) -> list[str]:
        """The files of weights, without a vision tower's."""
        tensor_files = [name for name in self.copied if name.endswith(TENSOR_FILES)]
        return sorted(name for name in tensor_files if not (is_imatrix(name) or is_tower(name)))

    def named(self, label: str | None, own_folder: str = ".") -> Contents:
        """Names the files for the label, and moves what no other type shares into `own_folder`."""
        paths = {file: copy.source for file, copy in self.sources.items()}
        new_names = published_names(paths, self.name, label) if label else {}
        copied = {new_names.get(name, name): name for name in self.copied if name != MODELFILE}
        written = {name: content for name, content in self.written.items() if name != RECIPE}
        written[Path(own_folder, RECIPE).as_posix()] = self.written[RECIPE]
        if label:
            _, metadata = open_gguf(paths[self.models[0]])
            way_to_the_top = "/".join(".." for _ in Path(own_folder).parts) or "."
            content = modelfile(list(new_names.values()), metadata, way_to_the_top)
            written[Path(own_folder, MODELFILE).as_posix()] = content
            written |= hub_files(metadata)
        commands = [with_names(command, new_names) for command in self.manifest.commands]
        manifest = replace(self.manifest, commands=commands)
        return replace(self, manifest=manifest, copied=copied, written=written, label=label)


def opened(place: Path, manifest: Manifest, trust: bool) -> Store:
    trusted = trusted_code(manifest) if trust else {}
    gpu_arch = manifest.checkpoints["."].get("gpu_arch")
    return open_checkpoint(Source.at(place, gpu_arch=gpu_arch, **trusted))


def _publishable(folder: Path) -> Manifest:
    """Reads the manifest, and refuses an output that is not fit to publish.

    The weights' digests are checked later, as they are copied.
    """
    manifest = read_manifest(folder)
    if list(manifest.checkpoints) != ["."]:
        problem = f"{folder} is not one checkpoint."
        if manifest.checkpoints:
            problem += f" Name one of its folders: {listed(manifest.checkpoints)}."
        raise UserError(problem)
    if is_package(manifest):
        raise UserError(
            f"{folder} is a package already. "
            "Upload it, or package the output that it was made from."
        )
    refuse(
        f"{folder} missed its bound, so it is not fit to publish. {failure}"
        for failure in manifest.failures
    )
    weights = [name for name in manifest.files if name.endswith(TENSOR_FILES)]
    too_large = [name for name in weights if manifest.files[name].size > HUB_FILE_LIMIT]
    refuse(
        f"{folder / name} is past the Hub's limit of {size(HUB_FILE_LIMIT)}. "
        "Split it with export.max_shard_gb=200."
        for name in too_large
    )
    damage = manifest.damage(folder, unread=weights)
    refuse(f"In {folder}, {problem} Run the recipe again." for problem in damage)
    return manifest


def _public_manifest(
    folder: Path, manifest: Manifest, privacy: Privacy, files: list[str], warn: Warn
) -> Manifest:
    """Takes what is private out of the manifest, and adds the summary of any kept answers."""
    public = privacy.manifest(left_out=manifest.files.keys() - {*files, CARD})
    if UNPUBLISHED in public.warnings:
        warnings = " ".join(manifest.warnings)
        warn(f"{UNPUBLISHED} Add to the card those that its readers need: {warnings}")
    if summary := summary_of(folder, manifest):
        public = replace(public, notes=public.notes | {kept.NOTE: asdict(summary)})
    return public


def _copies(
    folder: Path, manifest: Manifest, files: list[str], written: dict[str, bytes]
) -> dict[str, Copy]:
    """Returns a copy of each published file that is not written anew, as the recipe always is."""
    copies = {}
    for file in files:
        if file not in written and file != RECIPE:
            copies[file] = Copy(folder / file, manifest.files[file])
    return copies


def label_of(file: Path, manifest: Manifest) -> str:
    """Returns the type that a GGUF file is named for, such as Q4_K_M.

    A budget's choice is none of llama.cpp's mixes, so it goes by its bits for each weight too.
    """
    if recorded(manifest.checkpoints["."]).budgeted:
        return f"{figures(manifest)['bits_per_weight']:.2f}bpw-{type_label(file)}"
    return type_label(file)


def usual_name(public: Manifest, base_model: str | None) -> str:
    """Derives the model's name from its source's, in characters that suit a file's name."""
    source = base_model or flattened(public.config).get("model.path") or "model"
    name = recorded(public.checkpoints["."]).model_name(str(source).removesuffix(".gguf"))
    return re.sub(r"[^\w.-]+", "-", name or "").strip(".-") or "model"


def _given_name(file: Path, source: str | None) -> str | None:
    """Returns the model's name in a GGUF file, if it is a name of its own."""
    _, metadata = open_gguf(file)
    name: str | None = metadata.get("general.name")
    if name == "Phi-3":  # which only tells llama.cpp of the tokenizer
        return None
    if source and name == source.rpartition("/")[2]:  # which is only its base's
        return None
    return name


def _with_new_header(public: Manifest, file: str, header: NewHeader, model_name: str) -> Manifest:
    """Records a GGUF file's new size, which the card shows, and its new name for the model."""
    record = public.files[file]
    resized = replace(record, size=record.size - header.replaced + len(header.content))
    config = _with_model_name(public.config, model_name)
    return replace(public, files=public.files | {file: resized}, config=config)


def _with_model_name(config: Any, name: str | None) -> Any:
    """Sets the name in each GgufFile of a config, so that the job writes the package's header."""
    if not (name and isinstance(config, dict)):
        return config
    inner = {key: _with_model_name(value, name) for key, value in config.items()}
    if config.get("_target_") == "stages.GgufFile":
        inner["model_name"] = name
    return inner


def _recipe(folder: Path, public: Manifest, privacy: Privacy, model_name: str | None) -> bytes:
    """Returns the recipe to publish: the job's, or the output's own with what a budget chose."""
    if RECIPE not in public.files:
        return recipe_text(public.config, "What made this checkpoint.")
    text = (folder / RECIPE).read_text("utf-8")
    recipe = _with_model_name(privacy.config(yaml.safe_load(text)), model_name)
    if privacy.revision:
        recipe["model"]["revision"] = privacy.revision
    purpose = text.partition("\n")[0].removeprefix("# ")
    return as_yaml(recipe, purpose)


def card_metadata(folder: Path, manifest: Manifest, license: str | None) -> dict[str, Any]:
    """Returns what the new card inherits from the source's, with the user's licence if given."""
    provenance = recorded(manifest.checkpoints["."])
    card = provenance.card or {}
    if not card and CARD in manifest.files:
        card = card_facts(folder / CARD)
    metadata = {key: card[key] for key in INHERITED if key in card}
    if license:
        metadata["license"] = license
    if provenance.is_blind and "pipeline_tag" in metadata:
        metadata["pipeline_tag"] = "text-generation"
    return metadata


def _public_files(
    folder: Path, manifest: Manifest, privacy: Privacy, warn: Warn
) -> tuple[list[str], dict[str, bytes]]:
    """Returns the files to publish, and the bytes of those that get new content or a new name."""
    allowed = Allowed(folder, manifest)
    provenance = recorded(manifest.checkpoints["."])
    allowed_names = allowed.files()
    linked = [name for name in allowed_names if name in provenance.linked]
    if linked:
        _report_linked(linked, warn)
    names = [name for name in allowed_names if name not in linked]
    written = _cleaned_configs(folder, names, allowed, privacy)

    accounted_for = {*names, *linked}
    # The card of a model from the Hub is public already, unless it was edited in the cache.
    if provenance.source and CARD in manifest.files and CARD not in provenance.linked:
        card = (folder / CARD).read_bytes()
        if not privacy.finds_place_in(card):
            written[SOURCE_CARD] = card
            accounted_for.add(CARD)

    unneeded = [name for name in manifest.files if name not in accounted_for]
    for what, left_out in (("files", unneeded), ("keys", allowed.dropped)):
        if left_out:
            shown = listed(left_out, "and", limit=30)
            warn(f"These {what} are left out, as no loader is known to need them: {shown}.")
    return names, written


def _report_linked(linked: list[str], warn: Warn) -> None:
    """Warns of files that are left out for being links, or refuses if the tokenizer is one."""
    problem = f"{listed(linked, 'and')} came through links out of the model's folder"
    if any(matches(name, TOKENIZER) for name in linked):
        raise UserError(
            f"{problem}, and are not published. Copy them into that folder, and run again."
        )
    warn(f"{problem}, so they are left out. Copy in what is to be public, and run again.")


def _cleaned_configs(
    folder: Path, names: list[str], allowed: Allowed, privacy: Privacy
) -> dict[str, bytes]:
    """Returns new content for each config that holds something private.

    A config, a Python file or a notice that still has a local path after that is refused.
    """
    code = [name for name in names if name.endswith(".py")]
    cleaned = {}
    for name in names:
        if CONFIGS.fullmatch(Path(name).name):
            public = model_config(allowed.keys(name, code))
            if public != read_json(folder / name):
                cleaned[name] = json_bytes(public)
        if name.endswith(("config.json", ".py")) or NOTICE.fullmatch(name):
            content = cleaned.get(name) or (folder / name).read_bytes()
            if privacy.finds_place_in(content):
                raise UserError(
                    f"{folder / name} holds a local path. Take it out of the source, and run again."
                )
    return cleaned
