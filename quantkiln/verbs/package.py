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
from rich.filesize import decimal as size

from pipeline.errors import UserError, listed, refuse
from pipeline.files import json_bytes, read_json
from pipeline.manifest import Manifest
from pipeline.output import Output
from pipeline.recipe_file import RECIPE, as_yaml, recipe_text
from pipeline.writer import write_small_files
from quantkiln.publish.allowed import CONFIGS, NOTICE, Allowed
from quantkiln.publish.card import INHERITED, Origin, model_card
from quantkiln.publish.privacy import Privacy
from quantkiln.show import as_path, parser_for, print_json, say
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source
from stages.load import trusted_code
from stages.models.kv_scales import KV
from stages.models.manifests import read_manifest, recorded
from stages.models.model import encodings_of
from stages.sources.companions import TOKENIZER, card_metadata, matches

CARD, SOURCE_CARD = "README.md", "README.source.md"


def main(arguments: list[str]) -> None:
    parser = parser_for("package", opens_models=True)
    parser.add_argument("folder", type=as_path, help="an output, which is not changed")
    parser.add_argument("destination", type=as_path, help="a new or empty folder")
    parser.add_argument("--base-model", metavar="ID", help="the source's Hub id, if it was read from a folder")
    parser.add_argument("--license", metavar="ID", help="the source's licence, if its model card does not name it")
    options = parser.parse_args(arguments)
    folder, manifest, output = options.folder, read_manifest(options.folder), Output(options.destination)
    _check(folder, manifest, output)
    warnings, privacy = list[str](), Privacy(manifest)
    names, written = _public_files(folder, manifest, privacy, warnings.append)
    public = privacy.manifest(manifest.files.keys() - {*names, CARD})
    written.setdefault(RECIPE, recipe_text(public.config, "What made this checkpoint."))
    origin = _origin(folder, manifest, options, [*names, *written], warnings.append)
    written[CARD] = model_card(public, origin, _layers(folder, manifest, options.trust))
    with output.claimed():
        copied = {name: manifest.files[name] for name in names if name not in written}
        for name in copied:
            (output.staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, output.staging / name)
        files, notes = copied | write_small_files(output.staging, written), {"packaged": list(written)}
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


def _public_files(
    folder: Path, manifest: Manifest, privacy: Privacy, warn: Callable[[str], None]
) -> tuple[list[str], dict[str, bytes]]:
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


def _origin(folder: Path, manifest: Manifest, options: Any, files: list[str], warn: Callable[[str], None]) -> Origin:
    done = recorded(manifest.checkpoints["."])
    card = card_metadata(folder / CARD if CARD in manifest.files else None)
    metadata = {key: card[key] for key in INHERITED if key in card}
    metadata |= {"license": options.license} if options.license else {}
    is_blind = any(re.search("vis(ion|ual)", name) for name in done.left_out) and "mmproj.gguf" not in files
    metadata |= {"pipeline_tag": "text-generation"} if is_blind and "pipeline_tag" in metadata else {}
    if "license" not in metadata:
        warn("The source's model card names no licence, so this one has none. Name it with --license.")
    if not (base_model := options.base_model or done.source):
        warn("The source was a local folder, so the card has no base_model. Name its Hub id with --base-model.")
    return Origin(base_model, metadata, [name for name in files if NOTICE.fullmatch(name) or name == SOURCE_CARD])


def _layers(folder: Path, manifest: Manifest, trusted: bool) -> dict[str, str]:
    options = {"gpu_arch": manifest.checkpoints["."].get("gpu_arch"), **(trusted_code(manifest) if trusted else {})}
    store = open_checkpoint(Source.at(folder, **options))
    counts = Counter(
        map(str, {store[info.weight]: encoding for info, encoding in encodings_of(store).items()}.values())
    )
    layers = {name: f"{count} {'matrix' if count == 1 else 'matrices'}" for name, count in counts.most_common()}
    return layers | ({"KV cache": str(kv.grid)} if (kv := KV.get(store)) else {})
