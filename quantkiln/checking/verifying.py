"""Checks one output: its digests, its format and, if asked, its source and an engine."""

from __future__ import annotations

from argparse import Namespace
from itertools import chain
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.manifest import Manifest
from pipeline.pull import pull
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from quantkiln.checking.in_engines import Subject
from quantkiln.compose.trust import foreign_code
from stages.engines import ENGINES
from stages.formats.checkpoint import format_of, no_weights, open_checkpoint
from stages.formats.format import Format, Source
from stages.load import find_adapter, trusted_code, with_adapter
from stages.models.fused_scales import unequal_scale_warnings
from stages.models.manifests import files_folder, find_manifest
from stages.models.model import model_of
from stages.models.provenance import ROTATED, provenance_of
from stages.numerics.quantized import Quantized
from stages.passes.simulation import Unmodelled
from stages.sources import hub
from stages.transforms.rotation import rotated, rotation_between


def verified(place: Path, options: Namespace) -> dict[str, Any]:
    manifest = find_manifest(place)
    result: dict[str, Any] = {"problems": [], "remarks": [], "checked": []}
    if manifest:
        result["problems"] += manifest.damage(files_folder(place))
        result["checked"].append(f"the digests of {len(manifest.files)} files")
    else:
        result["remarks"].append("There is no manifest, so a changed byte would go unnoticed.")
    if (other := options.against or options.engine) and manifest and not manifest.checkpoints:
        raise UserError(f"{place} holds no checkpoint to compare with {other}.")
    for name, facts in (manifest.checkpoints if manifest else {".": {}}).items():
        try:
            _check(place / name, facts, manifest, options, result)
        except UserError as error:
            result["problems"].append(str(error))
    if (
        result["problems"]
        and options.against
        and manifest
        and (own := foreign_code(manifest.config))
    ):
        result["remarks"].append(
            f"The run used {listed(own, 'and')}. A weight that it changed counts as a problem here."
        )
    return {"ok": not result["problems"], **result}


def _check(
    folder: Path,
    facts: dict[str, Any],
    manifest: Manifest | None,
    options: Namespace,
    result: dict[str, Any],
) -> None:
    trusted = trusted_code(manifest) if options.trust else {}
    gpu_arch = options.gpu_arch or facts.get("gpu_arch")
    # Any layout reads back as codes of the right shape, so only a comparison needs the true one.
    opened = Source.at(
        folder, gpu_arch=gpu_arch or (None if options.against else "sm80"), **trusted
    )
    store = open_checkpoint(opened)
    if not model_of(store).files:
        raise UserError(no_weights(folder))
    present = [entry for name, entry in store.items() if name not in model_of(store).absent]
    parts = (
        each.parts.values() if isinstance(each, Quantized) else each.pieces() for each in present
    )
    for _ in pull(
        list(dict.fromkeys(chain(*parts)))
    ):  # the readers refuse what is not finite, or not consistent
        pass
    result["remarks"] += unequal_scale_warnings(store)
    if model_of(store).absent:
        result["remarks"].append(
            "llama.cpp's converter laid it out, so only the model's own matrices can be read back."
        )
        result["checked"].append("those matrices' names, shapes and values against the format")
    else:
        result["checked"].append("every tensor's name, shape and values against the format")
    source = None
    if options.against:
        if Path(options.against).exists() and hub.with_its_folder(Path(options.against)).samefile(
            folder
        ):
            result["remarks"].append(
                "It is compared with itself, which shows nothing. Name its source in --against."
            )
        # As the run read it: as floats of its dtype, and with the same adapters.
        given = hub.folder_of(options.against, "--against")
        dtype = facts.get("dtype", dtype_name(model_of(store).dtype))
        source = open_checkpoint(Source.at(given, dtype, dequantize=True, **trusted))
        merged_since = provenance_of(store).adapters[len(provenance_of(source).adapters) :]
        for adapter in [options.adapter] if options.adapter else merged_since:
            result["remarks"].append(
                f"{options.against} is taken as the base, and {adapter} is merged into it."
            )
            source = with_adapter(source, find_adapter(adapter), adapter)
        rotations = [provenance_of(store).rotation] if manifest else list(ROTATED)
        _check_against(store, source, format_of(opened), rotations, result)
        if model_of(store).absent:  # which an engine's answer is held against
            store = format_of(opened).align_with_source(store, source)[0]
    if options.engine_check:
        engine = ENGINES[options.engine]
        if format_of(opened).name not in engine.formats:
            raise UserError(
                f"{engine.title} does not read the format {format_of(opened).name}. Leave --engine out."
            )
        options.engine_check(Subject(store, folder, facts.get("tp", 1), source), result)


def _check_against(
    store: Store, source: Store, kind: type[Format], rotations: list[Any], result: dict[str, Any]
) -> None:
    from stages.passes.verification import compare

    try:
        simulation = kind.simulator(store)
    except Unmodelled as error:
        simulation = None
        result["remarks"].append(f"{error} Only the weights were compared.")
    own, expected, differences = kind.align_with_source(store, source)
    if rotation := rotation_between(own, source, rotations):
        # Aligning may round the norms, so it must come after their gains have gone into other weights.
        own, expected, _ = kind.align_with_source(store, rotated(source, rotation, torch.float32))
        result["remarks"].append(
            "The weights are rotated, and were compared with the source's, rotated alike."
        )
    comparison = compare(own, expected, provenance_of(store).solved is not False, simulation)
    result["problems"] += differences + comparison.problems
    if departures := provenance_of(store).departures:
        result["problems"].append(
            f"The rank files' config.json departs from the model in {listed(departures, 'and')}."
        )
    result["remarks"] += comparison.remarks
    result["layer_error"] = comparison.layer_error
    result["checked"].append("every layer against the source")
