"""`quantkiln package`"""

from __future__ import annotations

import re
import shlex
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from pipeline.errors import UserError, listed, reading, refuse, size
from pipeline.files import json_bytes, read_json
from pipeline.manifest import TENSOR_FILES, Manifest
from pipeline.output import Output
from pipeline.recipe_file import RECIPE, as_yaml, recipe_text
from pipeline.writer import write_small_files
from quantkiln.publish.card import INHERITED, Origin, model_card
from quantkiln.publish.privacy import Privacy, hub_model
from quantkiln.show import parser_for, print_json, say
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source
from stages.load import trusted_code
from stages.models.kv_scales import KV
from stages.models.model import encodings_of
from stages.reference import ANCESTORS
from stages.sources.companions import TOKENIZER, matches

CARD, SOURCE_CARD = "README.md", "README.source.md"
_NOTICE = re.compile(r"licen[cs]e|notice|copying|use_policy|readme\.source", re.IGNORECASE)


def main(arguments: list[str]) -> None:
    parser = parser_for("package")
    parser.add_argument("folder", type=lambda text: Path(text).expanduser(), help="an output, which is not changed")
    parser.add_argument("destination", type=lambda text: Path(text).expanduser(), help="a new or empty folder")
    parser.add_argument("--base-model", metavar="ID", help="the source's Hub id, if it was read from a folder")
    parser.add_argument("--license", metavar="ID", help="the source's licence, if its model card does not name it")
    parser.add_argument(
        "--trust", action="store_true", help="run the model's own code, and the family that the manifest names"
    )
    options = parser.parse_args(arguments)
    folder, manifest, output = options.folder, Manifest.read(options.folder), Output(options.destination)
    _check(folder, manifest, output)
    warnings, privacy = list[str](), Privacy(manifest)
    written, left_out = _private_files(folder, manifest, privacy, warnings.append)
    public = privacy.manifest()
    written.setdefault(RECIPE, recipe_text(public.config, "What made this checkpoint."))
    origin = _origin(folder, manifest, options, [*manifest.files, *written], warnings.append)
    written[CARD] = model_card(public, origin, _layers(folder, manifest, options.trust))
    with output.claimed():
        copied = {name: file for name, file in manifest.files.items() if name not in (*written, *left_out)}
        for name in copied:
            (output.staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, output.staging / name)
        files, notes = copied | write_small_files(output.staging, written), {"packaged": [*written, *left_out]}
        replace(public, files=files, notes=public.notes | notes).write(output.staging)
        _refuse_occupied(output)
        output.commit()
    if options.json:
        print_json({"output": output.path, "files": list(files), "warnings": warnings})
        return
    say(
        *(f"Warning: {warning}" for warning in warnings),
        f"Wrote {output.path}: {len(files)} files, {size(sum(file.size for file in files.values()))}.",
        f"Next: read its {CARD}, then hf upload YOUR/NAME {shlex.quote(str(options.destination))} .",
    )


def _check(folder: Path, manifest: Manifest, output: Output) -> None:
    if list(manifest.checkpoints) != ["."]:
        inner = f" Name one of its folders: {listed(manifest.checkpoints)}." if manifest.checkpoints else ""
        raise UserError(f"{folder} is not one checkpoint.{inner}")
    if "packaged" in manifest.notes:
        raise UserError(f"{folder} is a package already. Upload it, or package the output that it was made from.")
    output.check([folder], [Path.cwd()])
    _refuse_occupied(output)
    refuse(f"{folder} missed its bound, so it is not fit to publish. {failure}" for failure in manifest.failures)
    refuse(f"In {folder}, {damage} Run the recipe again." for damage in manifest.damage(folder))


def _refuse_occupied(output: Output) -> None:
    if output.occupied:
        raise UserError(f"{output.path} is not empty. Name a new folder.")


def _private_files(
    folder: Path, manifest: Manifest, privacy: Privacy, warn: Callable[[str], None]
) -> tuple[dict[str, bytes], list[str]]:
    """The files that are published with other content or another name, and those that cannot be."""
    written, left_out = {}, []
    for name in (name for name in manifest.files if not name.endswith(TENSOR_FILES)):
        content = (folder / name).read_bytes()
        if name == RECIPE:
            title = content.decode().partition("\n")[0].removeprefix("# ")
            recipe = privacy.scrubbed(yaml.safe_load(content))
            if privacy.revision:
                recipe["model"]["revision"] = privacy.revision
            written[name] = content = as_yaml(recipe, title)
        elif name.endswith(("config.json", "_map.json")):
            settings = read_json(folder / name)
            if (public := privacy.scrubbed(settings)) != settings:
                written[name] = content = json_bytes(public)
        # A vocabulary has tokens that look like paths.
        is_vocabulary = matches(name, TOKENIZER) and "config" not in name
        if not is_vocabulary and privacy.finds_place_in(content):
            if name.endswith(("config.json", ".py")) or name == RECIPE or _NOTICE.search(name):
                raise UserError(f"{folder / name} holds a local path. Take it out of the source, and run again.")
            warn(f"{name} holds a local path, and is left out.")
            left_out.append(name)
        elif name == CARD:
            written[SOURCE_CARD] = content
    return written, left_out


def _origin(folder: Path, manifest: Manifest, options: Any, files: list[str], warn: Callable[[str], None]) -> Origin:
    with reading(folder / CARD, "Correct the metadata at the top of the source's model card."):
        card = (metadata_load(folder / CARD) if CARD in manifest.files else None) or {}
    metadata = {key: card[key] for key in INHERITED if key in card} | (
        {"license": options.license} if options.license else {}
    )
    if "license" not in metadata:
        warn("The source's model card names no licence, so this one has none. Name it with --license.")
    if not (base_model := options.base_model or _hub_source(manifest)):
        warn("The source was a local folder, so the card has no base_model. Name its Hub id with --base-model.")
    return Origin(base_model, metadata, [name for name in files if _NOTICE.search(name)])


def _hub_source(manifest: Manifest | None) -> str | None:
    """Through earlier outputs, if those are still there."""
    for _ in range(ANCESTORS):
        if not (
            path := next((each.path for each in manifest.inputs if each.stage == "load"), None) if manifest else None
        ):
            break
        if found := hub_model(path):
            return found[0]
        manifest = Manifest.find(Path(path).parent)
    return None


def _layers(folder: Path, manifest: Manifest, trusted: bool) -> dict[str, str]:
    options = {"gpu_arch": manifest.checkpoints["."].get("gpu_arch"), **(trusted_code(manifest) if trusted else {})}
    store, _ = open_checkpoint(Source.at(folder, **options))
    counts = Counter(map(str, {store[row.weight]: encoding for row, encoding in encodings_of(store).items()}.values()))
    layers = {name: f"{count} {'matrix' if count == 1 else 'matrices'}" for name, count in counts.most_common()}
    return layers | ({"KV cache": str(kv.grid)} if (kv := KV.get(store)) else {})
