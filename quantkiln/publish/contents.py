"""What is published of one output."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import UserError, listed, refuse
from pipeline.files import json_bytes, read_json
from pipeline.manifest import TENSOR_FILES, Manifest
from pipeline.recipe_file import RECIPE, as_yaml, recipe_text
from quantkiln.compose.keys import flattened
from quantkiln.publish.allowed import CONFIGS, NOTICE, Allowed
from quantkiln.publish.privacy import Privacy
from quantkiln.ranking import figures
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source
from stages.formats.gguf.publishing import MODELFILE, is_tower, published_names, type_label, with_names
from stages.load import trusted_code
from stages.models.kv_scales import KV
from stages.models.kv_size import KvSize
from stages.models.manifests import read_manifest, recorded
from stages.models.model import encodings_of, model_of
from stages.sources.companions import TOKENIZER, card_metadata, is_imatrix, matches

CARD, SOURCE_CARD = "README.md", "README.source.md"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
Warn = Callable[[str], None]
TOWER_TENSOR = re.compile("vis(ion|ual)")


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

    @staticmethod
    def of(folder: Path, options: Options, warn: Warn) -> Contents:
        privacy = Privacy(manifest := _publishable(folder))
        names, written = _public_files(folder, manifest, privacy, warn)
        public = privacy.manifest(manifest.files.keys() - {*names, CARD})
        written.setdefault(RECIPE, recipe_text(public.config, "What made this checkpoint."))
        facts, trusted = manifest.checkpoints["."], trusted_code(manifest) if options.trust else {}
        store = open_checkpoint(Source.at(folder, gpu_arch=facts.get("gpu_arch"), **trusted))
        model, encodings = model_of(store), {store[info.weight]: each for info, each in encodings_of(store).items()}
        counts = Counter(map(str, encodings.values())).most_common()
        layers = {name: f"{count} {'matrix' if count == 1 else 'matrices'}" for name, count in counts}
        if not (base_model := options.base_model or recorded(facts).source):
            warn("The source was a local folder, so the card has no base_model. Name its Hub id with --base-model.")
        return Contents(
            folder,
            public,
            {name: name for name in names if name not in written},
            written,
            options.name or _name(public, base_model),
            _label(model.files[0], manifest) if facts["format"] == "gguf" else None,
            base_model,
            _metadata(folder, manifest, options.license, warn),
            layers | ({"KV cache": str(kv.grid)} if (kv := KV.get(store)) else {}),
            KvSize.of(store),
            model.positions,
        )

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
        copied = {names.get(name, name): name for name in self.copied if not (names and name == MODELFILE)}
        written = dict(self.written)
        if MODELFILE in self.copied.keys() - copied.keys():
            back = "." if own_folder == "." else "/".join(".." for _ in Path(own_folder).parts)
            written[MODELFILE] = with_names((self.folder / MODELFILE).read_text(), names, back).encode()
        written = {str(Path(own_folder, n)) if n in (RECIPE, MODELFILE) else n: each for n, each in written.items()}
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
    refuse(f"In {folder}, {damage} Run the recipe again." for damage in manifest.damage(folder, unread=weights))
    return manifest


def _label(file: Path, manifest: Manifest) -> str:
    """A budget's choice is none of llama.cpp's mixes, so it goes by its bits for each weight too."""
    is_budgeted = recorded(manifest.checkpoints["."]).budgeted
    return (f"{figures(manifest)['bits_per_weight']:.2f}bpw-" if is_budgeted else "") + type_label(file)


def _name(public: Manifest, base_model: str | None) -> str:
    """The source's last name, and those of the adapters that make it another model."""
    source = base_model or flattened(public.config).get("model.path") or "model"
    names = (Path(str(each)).name for each in (source, *recorded(public.checkpoints["."]).adapters))
    return re.sub(r"[^\w.-]+", "-", "-".join(name.removesuffix(".gguf") for name in names)).strip(".-") or "model"


def _metadata(folder: Path, manifest: Manifest, license: str | None, warn: Warn) -> dict[str, Any]:
    card = card_metadata(folder / CARD if CARD in manifest.files else None)
    left_out = recorded(manifest.checkpoints["."]).left_out
    metadata = {key: card[key] for key in INHERITED if key in card} | ({"license": license} if license else {})
    is_blind = any(map(TOWER_TENSOR.search, left_out)) and not any(map(is_tower, manifest.files))
    if "license" not in metadata:
        warn("The source's model card names no licence, so this one has none. Name it with --license.")
    return metadata | ({"pipeline_tag": "text-generation"} if is_blind and "pipeline_tag" in metadata else {})


def _public_files(folder: Path, manifest: Manifest, privacy: Privacy, warn: Warn) -> tuple[list[str], dict[str, bytes]]:
    """The output's files that are published, and those that get other content or another name."""
    allowed, done, written = Allowed(folder, manifest), recorded(manifest.checkpoints["."]), {}
    if linked := [name for name in allowed.files() if name in done.linked]:
        problem = f"{listed(linked, 'and')} came through links out of the model's folder"
        if any(matches(name, TOKENIZER) for name in linked):
            raise UserError(f"{problem}, and are not published. Copy them into that folder, and run again.")
        warn(f"{problem}, so they are left out. Copy in what is to be public, and run again.")
    names = [name for name in allowed.files() if name not in linked]
    for name in names:
        if name == RECIPE:
            title = (text := (folder / name).read_text()).partition("\n")[0].removeprefix("# ")
            recipe = privacy.scrubbed(yaml.safe_load(text))
            if privacy.revision:
                recipe["model"]["revision"] = privacy.revision
            written[name] = as_yaml(recipe, title)
        elif CONFIGS.fullmatch(Path(name).name):
            public = privacy.scrubbed(allowed.keys(name, [each for each in names if each.endswith(".py")]))
            written |= {name: json_bytes(public)} if public != read_json(folder / name) else {}
        is_searched = name.endswith(("config.json", ".py", ".yaml")) or NOTICE.fullmatch(name)
        if is_searched and privacy.finds_place_in(written.get(name) or (folder / name).read_bytes()):
            raise UserError(f"{folder / name} holds a local path. Take it out of the source, and run again.")
    if (
        done.source and CARD in manifest.files.keys() - done.linked
    ):  # it is public already, and a trainer's own card names its data
        written[SOURCE_CARD] = (folder / CARD).read_bytes()
    others = [name for name in manifest.files if name not in (*names, *linked, *[CARD] * (SOURCE_CARD in written))]
    for what, left_out in (("files", others), ("keys", allowed.dropped)):
        if left_out:
            warn(f"These {what} are left out, as no loader is known to need them: {listed(left_out, 'and', limit=30)}.")
    return names, written
