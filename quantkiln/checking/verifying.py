"""Checks one output: its digests, its format and, if asked, its source and an engine."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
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
    """Checks one output, and returns the finding that `verify` prints."""
    manifest = find_manifest(place)
    result: dict[str, Any] = {"problems": [], "remarks": [], "checked": []}
    if manifest:
        result["problems"] += manifest.damage(files_folder(place))
        result["checked"].append(f"the digests of {len(manifest.files)} files")
    else:
        result["remarks"].append("There is no manifest, so a changed byte would go unnoticed.")

    checkpoints = manifest.checkpoints if manifest else {".": {}}
    counterpart = options.against or options.engine
    if counterpart and not checkpoints:
        raise UserError(f"{place} holds no checkpoint to compare with {counterpart}.")
    for name, facts in checkpoints.items():
        try:
            _check(place / name, facts, manifest, options, result)
        except UserError as error:
            result["problems"].append(str(error))

    if result["problems"] and options.against and manifest:
        foreign = foreign_code(manifest.config)
        if foreign:
            result["remarks"].append(
                f"The run used {listed(foreign, 'and')}. "
                "A weight that it changed counts as a problem here."
            )
    return {"ok": not result["problems"], **result}


def _check(
    folder: Path,
    facts: dict[str, Any],
    manifest: Manifest | None,
    options: Namespace,
    result: dict[str, Any],
) -> None:
    """Checks one checkpoint, and adds to the result. `facts` are what the manifest has of it."""
    trusted = trusted_code(manifest) if options.trust else {}
    gpu_arch = options.gpu_arch or facts.get("gpu_arch")
    if not gpu_arch:
        # Any layout reads back as codes of the right shape. Only a comparison needs the true one.
        gpu_arch = None if options.against else "sm80"
    opened = Source.at(folder, gpu_arch=gpu_arch, **trusted)
    store = open_checkpoint(opened)
    if not model_of(store).files:
        raise UserError(no_weights(folder))
    _check_format(store, result)

    source = None
    if options.against:
        if _is_same_folder(Path(options.against), folder):
            result["remarks"].append(
                "It is compared with itself, which shows nothing. Name its source in --against."
            )
        source = _source_as_it_was_read(store, facts, trusted, options, result)
        rotations = [provenance_of(store).rotation] if manifest else list(ROTATED)
        _check_against(store, source, format_of(opened), rotations, result)
        if model_of(store).absent:
            # An engine's answer is held against a whole model, so the source fills the gaps.
            store = format_of(opened).align_with_source(store, source)[0]

    if options.engine_check:
        engine = ENGINES[options.engine]
        format_name = format_of(opened).name
        if format_name not in engine.formats:
            raise UserError(
                f"{engine.title} does not read the format {format_name}. Leave --engine out."
            )
        options.engine_check(Subject(store, folder, facts.get("tp", 1), source), result)


def _check_format(store: Store, result: dict[str, Any]) -> None:
    """Reads every tensor once. The readers refuse what is not finite, or not consistent."""
    absent = model_of(store).absent
    parts: list[Entry] = []
    for name, entry in store.items():
        if name in absent:
            continue
        if isinstance(entry, Quantized):
            parts += entry.parts.values()
        else:
            parts += entry.pieces()
    for _ in pull(list(dict.fromkeys(parts))):
        pass
    result["remarks"] += unequal_scale_warnings(store)
    if absent:
        result["remarks"].append(
            "llama.cpp's converter laid it out, so only the model's own matrices can be read back."
        )
        result["checked"].append("those matrices' names, shapes and values against the format")
    else:
        result["checked"].append("every tensor's name, shape and values against the format")


def _is_same_folder(against: Path, folder: Path) -> bool:
    return against.exists() and hub.with_its_folder(against).samefile(folder)


def _source_as_it_was_read(
    store: Store,
    facts: dict[str, Any],
    trusted: Mapping[str, Any],
    options: Namespace,
    result: dict[str, Any],
) -> Store:
    """Opens --against as the run read it: as floats of its dtype, and with the same adapters."""
    folder = hub.folder_of(options.against, "--against")
    dtype = facts.get("dtype", dtype_name(model_of(store).dtype))
    source = open_checkpoint(Source.at(folder, dtype, dequantize=True, **trusted))
    merged_before = len(provenance_of(source).adapters)
    merged_since = provenance_of(store).adapters[merged_before:]
    adapters = [options.adapter] if options.adapter else merged_since
    for adapter in adapters:
        result["remarks"].append(
            f"{options.against} is taken as the base, and {adapter} is merged into it."
        )
        source = with_adapter(source, find_adapter(adapter), adapter)
    return source


def _check_against(
    store: Store, source: Store, format: type[Format], rotations: list[Any], result: dict[str, Any]
) -> None:
    """Compares every layer with the source's. `rotations` are those that the weights may have."""
    from stages.passes.verification import compare

    try:
        simulation = format.simulator(store)
    except Unmodelled as error:
        simulation = None
        result["remarks"].append(f"{error} Only the weights were compared.")
    actual, expected, differences = format.align_with_source(store, source)
    if rotation := rotation_between(actual, source, rotations):
        # Aligning may round the norms, so their gains must first go into the other weights.
        rotated_source = rotated(source, rotation, torch.float32)
        actual, expected, _ = format.align_with_source(store, rotated_source)
        result["remarks"].append(
            "The weights are rotated, and were compared with the source's, rotated alike."
        )
    may_be_solved = provenance_of(store).solved is not False
    comparison = compare(actual, expected, may_be_solved, simulation)
    result["problems"] += differences + comparison.problems
    if departures := provenance_of(store).departures:
        result["problems"].append(
            f"The rank files' config.json departs from the model in {listed(departures, 'and')}."
        )
    result["remarks"] += comparison.remarks
    result["layer_error"] = comparison.layer_error
    result["checked"].append("every layer against the source")
