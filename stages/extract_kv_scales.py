"""The stage that writes kv_cache_scales.json from an export's own scales."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline import Context, Stage, Store, UserError
from pipeline.files import read_json
from pipeline.options import Count, Location, Revision
from stages.engines.sglang import announce_kv_file
from stages.formats import kv_scales_file
from stages.formats.exported_scales import Metadata, rank_files, scales_by_rank
from stages.numerics.grids import FP8, INT8
from stages.sources import hub


@dataclass(frozen=True)
class Scales:
    """The `scales` options."""

    load_format: Literal["auto", "safetensors", "bin", "pt", "npz"] = "auto"
    name: str = kv_scales_file.NAME
    tp: Count | None = None
    model_type: str | None = None
    in_place: bool = False

    def __post_init__(self) -> None:
        kv_scales_file.check_name(self.name)


@dataclass(frozen=True)
class ExtractKvScales(Stage):
    """Reads the KV scales in an export's rank files, and writes them as one file of FP8 scales."""

    path: Location
    revision: Revision = None
    scales: Scales = Scales()

    def run(self, store: Store, ctx: Context) -> None:
        if self.path is None:
            raise UserError("Name the export whose scales you want: model.path=FOLDER.")
        options = self.scales
        folder = ctx.input(hub.folder_of(self.path, "model.path", self.revision))
        if self.revision and hub.local_folder(self.path, "model.path"):
            ctx.warn("model.path is no Hub id, so model.revision had no effect.")

        files = rank_files(folder, options.load_format)
        metadata = Metadata.beside(folder)
        metadata_files = [path for _, path in metadata.values.values()]
        for path in dict.fromkeys([*files, *metadata_files]):
            ctx.input(path)

        scales = _for_fp8(scales_by_rank(files, metadata, options.tp), metadata, ctx)
        model_type = metadata.model_type(options.model_type)
        content = kv_scales_file.as_bytes(model_type, scales)
        ctx.save(options.name, content)
        if options.in_place:
            target = folder / options.name
            _refuse_to_replace(target, ctx)
            ctx.outputs.beside[target] = content
        else:
            target = ctx.settings.output / options.name
        announce_kv_file(ctx, target, len(scales), model_type)


def _for_fp8(scales: list[list[float]], metadata: Metadata, ctx: Context) -> list[list[float]]:
    """The scales of each rank and layer, converted if they are for an INT8 cache."""
    kv_type = str(metadata.get("KV type", "FP8")).upper()
    if kv_type == "FP8":
        return scales
    if kv_type != "INT8":
        _, path = metadata.values["KV type"]
        raise UserError(f"{path} gives the KV type as {kv_type}. Only FP8 and INT8 scales convert.")
    ctx.warn("The export's KV scales are for INT8. They were converted to FP8, by 127/448.")
    converted = []
    for rank_scales in scales:
        converted.append([scale * INT8.high / FP8.high for scale in rank_scales])
    return converted


def _refuse_to_replace(target: Path, ctx: Context) -> None:
    """Refuses a file of the export itself and, without overwrite=true, an earlier scales file."""
    is_input = target.absolute() in ctx.inputs
    if is_input or (target.exists() and "kv_cache" not in read_json(target)):
        raise UserError(f"{target} is a part of the export. Choose another scales.name.")
    if target.exists() and not ctx.settings.overwrite:
        raise UserError(
            f"{target} exists. Replace it with overwrite=true, or choose another scales.name."
        )
