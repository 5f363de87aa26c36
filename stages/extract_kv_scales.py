"""The stage that writes kv_cache_scales.json from an export's own scales."""

from __future__ import annotations

from dataclasses import dataclass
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
    path: Location
    revision: Revision = None
    scales: Scales = Scales()

    def run(self, store: Store, ctx: Context) -> None:
        if self.path is None:
            raise UserError("Name the export whose scales you want: model.path=FOLDER.")
        options, folder = (
            self.scales,
            ctx.input(hub.folder_of(self.path, "model.path", self.revision)),
        )
        if self.revision and hub.local_folder(self.path, "model.path"):
            ctx.warn("model.path is no Hub id, so model.revision had no effect.")
        files, metadata = rank_files(folder, options.load_format), Metadata.beside(folder)
        for path in dict.fromkeys([*files, *(path for _, path in metadata.values.values())]):
            ctx.input(path)
        scales = scales_by_rank(files, metadata, options.tp)
        kind = str(metadata.get("KV type", "FP8")).upper()
        if kind == "INT8":
            ctx.warn("The export's KV scales are for INT8. They were converted to FP8, by 127/448.")
            scales = [[scale * INT8.high / FP8.high for scale in layers] for layers in scales]
        elif kind != "FP8":
            raise UserError(
                f"{metadata.values['KV type'][1]} gives the KV type as {kind}. Only FP8 and INT8 scales convert."
            )
        model_type = metadata.model_type(options.model_type)
        content = kv_scales_file.as_bytes(model_type, scales)
        ctx.save(options.name, content)
        target = (folder if options.in_place else ctx.settings.output) / options.name
        if options.in_place:
            if target.absolute() in ctx.inputs or (
                target.exists() and "kv_cache" not in read_json(target)
            ):
                raise UserError(f"{target} is a part of the export. Choose another scales.name.")
            if target.exists() and not ctx.settings.overwrite:
                raise UserError(
                    f"{target} exists. Replace it with overwrite=true, or choose another scales.name."
                )
            ctx.outputs.beside[target] = content
        announce_kv_file(ctx, target, len(scales), model_type)
