"""The MLX folder's writer and reader."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.options import Positive
from pipeline.ranks import Layout
from pipeline.store import Store
from pipeline.tensorfile import dtype_name, open_with_metadata
from stages.engines.checkpoint_view import CheckpointView
from stages.families import vision_for
from stages.formats.format import DTYPES, Destination, Source, record_left_out
from stages.formats.hf.shards import write_shards
from stages.formats.laid_out import LaidOutFormat, as_store
from stages.formats.mlx.config import config_for, language_config, refuse_unmodelled
from stages.formats.mlx.layout import family_of, layout_of, module_of
from stages.formats.mlx.scheme import MENU
from stages.formats.mlx.tensors import in_folder, read_weights, settings_of
from stages.models.config_differences import setting_problems
from stages.models.model import Model, is_quantized, is_tied, model_of, whole_model_of
from stages.numerics.quantized import Quantized
from stages.sources.shards import read_shards, weight_files
from stages.sources.weights import Tensors
from stages.targets.layout import TargetTensor, weights_in
from stages.targets.mlx_tower import PREFIX, MlxTower, tower_of


@dataclass(frozen=True)
class MlxFolder(LaidOutFormat):
    max_shard_gb: Positive = 5.0
    vision: bool = True

    name = usual_engine = "mlx"
    menu = MENU
    kv_flag = "mlx-lm's --kv-bits"

    # Writing.

    def parameters(self, store: Store) -> int:
        model = model_of(store)
        return sum(math.prod(tensor.shape) for tensor in self._layout(model, model.table.tied))

    def check(self, store: Store) -> None:
        super().check(store)
        family_of(model_of(store))
        if not is_quantized(store):
            raise UserError("export=mlx cannot hold a float model. Use recipe=mlx.")
        for weight in store.values():
            if isinstance(weight, Quantized) and not (
                settings_of(weight) or "g_idx" in weight.parts
            ):
                raise UserError(
                    f"export=mlx cannot hold {weight.encoding}. Quantize the float model with recipe=mlx."
                )

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        model = model_of(store)
        return _after_adding_one(layout_of(model, is_tied(store)), store, model.dtype)

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model, store = whole_model_of(store), store.copy()
        tower, layout = self._tower(model), self._layout(model, is_tied(store))
        config = config_for(model, _shares_head(tower, is_tied(store)), tower)
        record_left_out(store, weights_in(layout), to.ctx)
        if not self.vision and not tower_of(model):
            to.ctx.warn(
                "This model has no vision tower that MLX holds, so export.vision had no effect."
            )
        if (
            context := config.get("text_config", config).get(
                "max_position_embeddings", model.positions
            )
        ) < model.positions:
            to.ctx.warn(
                f"mlx-lm has no sliding window in this family, so the folder's context length is {context}."
            )
        tensors, modules = dict[str, Entry](), dict[str, dict[str, Any]]()
        for tensor in layout:
            own, settings = in_folder(tensor, store, model.dtype)
            in_full = partial(_full_name, model, tower, tensor)
            tensors |= {in_full(name): entry for name, entry in own.items()}
            modules |= {in_full(module_of(tensor)): settings} if settings else {}
        write_shards(tensors, self.max_shard_gb * 1e9, to)
        usual = dict(Counter(tuple(each.items()) for each in modules.values()).most_common(1)[0][0])
        quantization = usual | {name: each for name, each in modules.items() if each != usual}
        config |= {"quantization": quantization, "quantization_config": quantization}
        return CheckpointView(self.name, store, Layout(), config, tensors, family=model.text_type)

    def _tower(self, model: Model) -> MlxTower | None:
        return tower_of(model) if self.vision else None

    def _layout(self, model: Model, tied: bool) -> list[TargetTensor]:
        tower = self._tower(model)
        return [*layout_of(model, _shares_head(tower, tied)), *(tower.layout() if tower else ())]

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Also the float folders that mlx-lm has saved, whose tensors have its names and layouts."""
        if isinstance(settings := source.config.get("quantization"), dict):
            return "bits" in settings
        if not source.family_of(source.config).mlx or source.config.get("quantization_config"):
            return False
        shards = [file for file in weight_files(source.folder) if file.suffix == ".safetensors"]
        return bool(shards) and open_with_metadata(shards[0])[1].get("format") == "mlx"

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, is_tied: bool = False, dtype: object = None) -> Model:
        config = language_config(source.config, is_tied)
        model = source.model(source.declaration(config), config, dtype or config.get("dtype"))
        return replace(
            model, source_config=config | {"architectures": [type(model.empty()).__name__]}
        )

    @classmethod
    def read(cls, source: Source) -> Store:
        tensors, quantization, others = _language_model(source)
        dtypes = Counter(dtype_name(entry.dtype) for entry in tensors.entries.values())
        model = cls.model(
            source, "lm_head.weight" not in tensors, max(DTYPES, key=dtypes.__getitem__)
        )
        model, table = replace(model, unread=others), model.table
        if (
            quantization
        ):  # floats are only a source, and are taken as transformers reads their config
            refuse_unmodelled(model)
        dtype = None if source.dtype == "auto" else model.dtype
        store = as_store(
            read_weights(layout_of(model, table.tied), tensors, quantization, dtype), model
        )
        tensors.finish()
        return store

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """The configs are compared in mlx-lm's terms, and the tensors are read again as the source's weights."""
        own, model, source = model_of(store), model_of(source), source.copy()
        layout = layout_of(model, own.table.tied)
        if {each.name: each.shape for each in layout} != {
            e.name: e.shape for e in layout_of(own, own.table.tied)
        }:
            return store, source, []
        renamed = source.copy()
        renamed |= read_weights(layout, _language_model(Source.at(own.folder))[0], {}, None)
        if own.table.tied and model.table.head:
            renamed[model.table.head.weight] = renamed[model.table.embedding.weight]
        source |= _after_adding_one(layout, source, own.dtype)
        renamed |= _tower_in(own.folder, model)
        read_back = cls.model(
            Source(model.folder, config_for(model, own.table.tied), family=model.family)
        )
        found, wanted = (config_for(each, own.table.tied) for each in (own, read_back))
        return renamed, source, setting_problems(found, wanted)


def _full_name(model: Model, tower: MlxTower | None, tensor: TargetTensor, name: str) -> str:
    """Of a part of that tensor. In a vision model's folder, the language model is one module of several."""
    if tensor.first.stack == "tower":
        return name
    if tower:
        return tower.language_name(name)
    return PREFIX + name if family_of(model)[0].wrapper else name


def _shares_head(tower: MlxTower | None, tied: bool) -> bool:
    return tied and not (tower and tower.needs_head)


def _tower_in(folder: Path, source: Model) -> dict[str, Entry]:
    """Under the source's names. It is empty for a folder without one."""
    tower, entries = tower_of(source), read_shards(folder)
    layout = [tensor for tensor in tower.layout() if tensor.name in entries] if tower else []
    return read_weights(layout, Tensors(entries, folder), {}, None)


def _after_adding_one(
    layout: Sequence[TargetTensor], store: Store, dtype: torch.dtype
) -> dict[str, Entry]:
    """The norms that a folder has with one added, which rounds them, as they are read back from it."""
    moved = [tensor for tensor in layout if tensor.transforms and len(tensor.shape) == 1]
    floats = {
        name: entry
        for tensor in moved
        for name, entry in in_folder(tensor, store, dtype)[0].items()
    }
    return read_weights(moved, Tensors(floats, model_of(store).folder), {}, None)


def _language_model(source: Source) -> tuple[Tensors, dict[str, Any], tuple[str, ...]]:
    """Its tensors and its modules' settings, without a vision model's prefix, and the folder's other parts."""
    entries = read_shards(source.folder)
    prefix = PREFIX * any(name.startswith(PREFIX) for name in entries)
    vision = vision_for(source.config)
    own_name = ((vision and vision.mlx) or MlxTower).own_name
    own = {own_name(name): entry for name, entry in entries.items() if name.startswith(prefix)}
    others = {name.partition(".")[0]: None for name in entries if not name.startswith(prefix)}
    settings = source.config.get("quantization") or {}
    quantization = {own_name(name): each for name, each in settings.items()}
    return Tensors(own, source.folder), quantization, tuple(others)
