"""`quantkiln verify`"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from pipeline.manifest import Manifest
from pipeline.pull import pull
from pipeline.store import Store
from quantkiln.compose.trust import foreign_code
from quantkiln.engine_checks import CHECKS, Subject
from quantkiln.show import parser_for, print_json, say
from stages.engines import ENGINES
from stages.formats.checkpoint import format_of, no_weights, open_checkpoint
from stages.formats.format import DEPARTURES, Format, Source
from stages.load import Checkpoint, find_adapter, trusted_code, with_adapter
from stages.models.fused_scales import unequal_scale_warnings
from stages.numerics.quantized import Quantized
from stages.passes.simulation import Unmodelled
from stages.sources import hub
from stages.transforms.rotation import as_rotated_as

SHOWN = 12


def main(arguments: list[str]) -> int:
    parser = parser_for("verify")
    parser.add_argument("folder", type=lambda text: hub.with_its_folder(Path(text).expanduser()))
    parser.add_argument("--against", metavar="MODEL", help="the float model: a folder or a Hub id")
    parser.add_argument("--gpu-arch", help="the GPU that rank files are laid out for, if they have no manifest")
    parser.add_argument(
        "--trust", action="store_true", help="run the model's own code, and the family that the manifest names"
    )
    parser.add_argument(
        "--engine", choices=list(CHECKS), help="load it in the real engine, and compare log-probabilities"
    )
    parser.add_argument(
        "--engine-path",
        type=lambda text: Path(text).expanduser(),
        metavar="BIN",
        help="the folder of that engine's python or programs (default: on PATH)",
    )
    parser.add_argument("--engine-timeout", type=float, default=1800, metavar="SECONDS", help="(default: 1800)")
    options = parser.parse_args(arguments)
    if options.engine_path and not options.engine:
        raise UserError("--engine-path needs --engine vllm or llama_cpp.")
    options.engine_check = options.engine and CHECKS[options.engine](options.engine_path, options.engine_timeout)
    manifest = Manifest.find(options.folder)
    result: dict[str, Any] = {
        "problems": manifest.damage(options.folder) if manifest else [],
        "remarks": [],
        "checked": [],
    }
    if manifest:
        result["checked"].append(f"the digests of {len(manifest.files)} files")
    else:
        result["remarks"].append("There is no manifest, so a changed byte would go unnoticed.")
    if (other := options.against or options.engine) and manifest and not manifest.checkpoints:
        raise UserError(f"{options.folder} holds no checkpoint to compare with {other}.")
    for name, facts in (manifest.checkpoints if manifest else {".": {}}).items():
        try:
            _check(options.folder / name, facts, manifest, options, result)
        except UserError as error:
            result["problems"].append(str(error))
    problems = result["problems"]
    if problems and options.against and manifest and (own := foreign_code(manifest.config)):
        result["remarks"].append(
            f"The run used {listed(own, 'and')}. A weight that it changed counts as a problem here."
        )
    if options.json:
        print_json({"ok": not problems, **result})
    else:
        say(*result["remarks"], *(f"Problem: {problem}" for problem in problems[:SHOWN]))
        if errors := result.get("layer_error"):
            say(f"On random tokens, rounding moves a layer's output by {min(errors):.2%} to {max(errors):.2%}.")
        say(
            f"FAILED, with {len(problems)} problems."
            if problems
            else f"OK: checked {listed(result['checked'], 'and')}."
        )
    return int(bool(problems))


def _check(
    folder: Path, facts: dict[str, Any], manifest: Manifest | None, options: Namespace, result: dict[str, Any]
) -> None:
    trusted = trusted_code(manifest) if options.trust else {}
    gpu_arch = options.gpu_arch or facts.get("gpu_arch")
    # Any layout reads back as codes of the right shape, so only a comparison needs the true one.
    opened = Source.at(folder, gpu_arch=gpu_arch or (None if options.against else "sm80"), **trusted)
    store, files = open_checkpoint(opened)
    if not files:
        raise UserError(no_weights(folder))
    parts = [
        part
        for entry in store.values()
        for part in (entry.parts.values() if isinstance(entry, Quantized) else entry.pieces())
    ]
    for _ in pull(list(dict.fromkeys(parts))):  # the readers refuse what is not finite, or not consistent
        pass
    result["remarks"] += unequal_scale_warnings(store)
    result["checked"].append("every tensor's name, shape and values against the format")
    source = None
    if options.against:
        if Path(options.against).exists() and hub.with_its_folder(Path(options.against)).samefile(folder):
            result["remarks"].append("It is compared with itself, which shows nothing. Name its source in --against.")
        adapter = Checkpoint.recorded(manifest).adapter if manifest else None
        if adapter:
            result["remarks"].append(f"{options.against} is taken as the base, and {adapter} is merged into it.")
        source = _source(Source.at(hub.folder_of(options.against, "--against"), dequantize=True, **trusted), adapter)
        _check_against(store, source, format_of(opened), facts.get("solved") is not False, result)
    if options.engine_check:
        engine = ENGINES[options.engine]
        if format_of(opened).name not in engine.formats:
            raise UserError(f"{engine.title} does not read the format {format_of(opened).name}. Leave --engine out.")
        options.engine_check(Subject(store, files[0] if opened.gguf else folder, facts.get("tp", 1), source), result)


def _source(given: Source, adapter: str | None) -> Store:
    """As the run read it: as floats, and with the same adapter."""
    source, _ = open_checkpoint(given)
    return with_adapter(source, given, find_adapter(adapter)) if adapter else source


def _check_against(store: Store, source: Store, kind: type[Format], solved: bool, result: dict[str, Any]) -> None:
    from stages.passes.verification import compare

    try:
        simulation = kind.simulator(store)
    except Unmodelled as error:
        simulation = None
        result["remarks"].append(f"{error} Only the weights were compared.")
    own, source, differences = kind.beside(store, source)
    if (expected := as_rotated_as(own, source)) is not source:
        result["remarks"].append("The weights are rotated, and were compared with the source's, rotated alike.")
    comparison = compare(own, expected, solved, simulation)
    result["problems"] += differences + comparison.problems
    if departures := DEPARTURES.get(store):
        result["problems"].append(f"The rank files' config.json departs from the model in {listed(departures, 'and')}.")
    result["remarks"] += comparison.remarks
    result["layer_error"] = comparison.layer_error
    result["checked"].append("every layer against the source")
