"""The MLX folder's writer and reader."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
        family_of(model_of(store))  # refuses a family that has no layout
        if not is_quantized(store):
            raise UserError("export=mlx cannot hold a float model. Use recipe=mlx.")
        for weight in store.values():
            if not isinstance(weight, Quantized):
                continue
            # A g_idx may be the layout's own order of columns. `in_folder` refuses any other.
            if not settings_of(weight) and "g_idx" not in weight.parts:
                raise UserError(
                    f"export=mlx cannot hold {weight.encoding}. "
                    "Quantize the float model with recipe=mlx."
                )

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        """The norms whose values the folder rounds, so that a score is measured with those."""
        model = model_of(store)
        return _after_adding_one(layout_of(model, is_tied(store)), store, model.dtype)

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model = whole_model_of(store)
        store = store.copy()  # what is recorded below is true of this checkpoint alone
        tower = self._tower(model)
        layout = self._layout(model, is_tied(store))
        config = config_for(model, _shares_head(tower, is_tied(store)), tower)
        record_left_out(store, weights_in(layout), to.ctx)
        if not self.vision and not tower_of(model):
            to.ctx.warn(
                "This model has no vision tower that MLX holds, so export.vision had no effect."
            )
        context = config.get("text_config", config).get("max_position_embeddings", model.positions)
        # `config_for` cuts the context to a sliding window that mlx-lm would ignore.
        if context < model.positions:
            to.ctx.warn(
                "mlx-lm has no sliding window in this family, "
                f"so the folder's context length is {context}."
            )

        tensors: dict[str, Entry] = {}
        by_module: dict[str, dict[str, Any]] = {}
        for tensor in layout:
            entries, settings = in_folder(tensor, store, model.dtype)
            for name, entry in entries.items():
                tensors[_full_name(model, tower, tensor, name)] = entry
            if settings:
                by_module[_full_name(model, tower, tensor, module_of(tensor))] = settings
        write_shards(tensors, self.max_shard_gb * 1e9, to)
        quantization = _quantization(by_module)
        config |= {"quantization": quantization, "quantization_config": quantization}
        # `write_checkpoint` saves the view's config as config.json.
        return CheckpointView(self.name, store, Layout(), config, tensors, family=model.text_type)

    def _tower(self, model: Model) -> MlxTower | None:
        return tower_of(model) if self.vision else None

    def _layout(self, model: Model, tied: bool) -> list[TargetTensor]:
        """The tensors of the language model, and of the tower if that is written."""
        tower = self._tower(model)
        layout = list(layout_of(model, _shares_head(tower, tied)))
        if tower:
            layout += tower.layout()
        return layout

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether it is a quantized MLX folder, or a float one that mlx-lm has saved.

        The tensors of such a float folder have mlx-lm's names and layouts too.
        """
        settings = source.config.get("quantization")
        if isinstance(settings, dict):
            return "bits" in settings
        if not source.family_of(source.config).mlx or source.config.get("quantization_config"):
            return False
        shards = [file for file in weight_files(source.folder) if file.suffix == ".safetensors"]
        if not shards:
            return False
        _, metadata = open_with_metadata(shards[0])
        return metadata.get("format") == "mlx"

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        return weight_files(source.folder)

    @classmethod
    def model(cls, source: Source, is_tied: bool = False, dtype: object = None) -> Model:
        config = language_config(source.config, is_tied)
        model = source.model(source.declaration(config), config, dtype or config.get("dtype"))
        class_name = type(model.empty()).__name__
        return replace(model, source_config=config | {"architectures": [class_name]})

    @classmethod
    def read(cls, source: Source) -> Store:
        tensors, quantization, other_parts = _language_model(source)
        counts = Counter(dtype_name(entry.dtype) for entry in tensors.entries.values())
        commonest_dtype = max(DTYPES, key=lambda name: counts[name])
        model = cls.model(source, is_tied="lm_head.weight" not in tensors, dtype=commonest_dtype)
        model = replace(model, unread=other_parts)
        # A float folder is only a source, and is taken as transformers reads its config.
        if quantization:
            refuse_unmodelled(model)
        # Float tensors keep their stored dtypes, unless the user has asked for one.
        dtype = None if source.dtype == "auto" else model.dtype
        weights = read_weights(layout_of(model, model.table.tied), tensors, quantization, dtype)
        store = as_store(weights, model)
        tensors.finish()  # refuses any tensor that the layout did not take
        return store

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """Reads the folder as the source's weights, and compares the configs in mlx-lm's terms.

        `verify` calls it with the folder's store and the source's. It returns the folder's weights
        in a store of the source's model, the source with its norms rounded as the folder's are, and
        the differences between the configs. Both stores then have the source's config, so comparing
        them would not show those differences.
        """
        folder_model = model_of(store)
        source_model = model_of(source)
        source = source.copy()
        tied = folder_model.table.tied
        layout = layout_of(source_model, tied)
        if _shapes(layout) != _shapes(layout_of(folder_model, tied)):
            return store, source, []  # `verification.compare` reports that the shapes differ

        tensors, _, _ = _language_model(Source.at(folder_model.folder))
        # `renamed` gets the folder's weights under the source's names. `read_weights` tells
        # encodings from the tensors, and would use `quantization` only to check them. A weight that
        # the folder lacks, as in a tower that was left out, keeps the source's value.
        renamed = source.copy()
        renamed |= read_weights(layout, tensors, quantization={}, dtype=None)
        table = source_model.table
        if tied and table.head:
            renamed[table.head.weight] = renamed[table.embedding.weight]
        source |= _after_adding_one(layout, source, folder_model.dtype)
        renamed |= _tower_in(folder_model.folder, source_model)

        # The source's config is written and read back, as the folder's has been.
        written = config_for(source_model, tied)
        read_back = cls.model(Source(source_model.folder, written, family=source_model.family))
        problems = setting_problems(config_for(folder_model, tied), config_for(read_back, tied))
        return renamed, source, problems


def _full_name(model: Model, tower: MlxTower | None, tensor: TargetTensor, name: str) -> str:
    """The name in the folder of one of a tensor's entries, or of its module.

    In a vision model's folder, the language model is one module of several.
    """
    if tensor.first.stack == "tower":
        return name
    if tower:
        return tower.language_name(name)
    family, _ = family_of(model)
    return PREFIX + name if family.wrapper else name


def _quantization(by_module: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The config's "quantization": the commonest settings, and each module that has others."""
    counts = Counter(tuple(settings.items()) for settings in by_module.values())
    commonest, _ = counts.most_common(1)[0]
    usual = dict(commonest)
    overrides = {module: settings for module, settings in by_module.items() if settings != usual}
    return usual | overrides


def _shapes(layout: Sequence[TargetTensor]) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tensor.shape for tensor in layout}


def _shares_head(tower: MlxTower | None, tied: bool) -> bool:
    """Whether the folder leaves out a tied head. Some vision models need one of their own."""
    return tied and not (tower and tower.needs_head)


def _tower_in(folder: Path, source: Model) -> dict[str, Entry]:
    """The weights of the folder's vision tower, if it has one, under the source's names."""
    tower = tower_of(source)
    entries = read_shards(folder)
    layout = []
    if tower:
        layout = [tensor for tensor in tower.layout() if tensor.name in entries]
    return read_weights(layout, Tensors(entries, folder), quantization={}, dtype=None)


def _after_adding_one(
    layout: Sequence[TargetTensor], store: Store, dtype: torch.dtype
) -> dict[str, Entry]:
    """The norms that a folder stores as 1 + weight, with the values that they are read back with.

    Some families' norms multiply by 1 + weight, and mlx-lm wants that sum. The folder has it in
    `dtype`, which rounds off the weight's low bits.
    """
    # In MLX's layouts, these norms are the only vectors that have a transform.
    norms = [tensor for tensor in layout if tensor.transforms and len(tensor.shape) == 1]
    stored: dict[str, Entry] = {}
    for tensor in norms:
        entries, _ = in_folder(tensor, store, dtype)
        stored |= entries
    tensors = Tensors(stored, model_of(store).folder)
    return read_weights(norms, tensors, quantization={}, dtype=None)


def _language_model(source: Source) -> tuple[Tensors, dict[str, Any], tuple[str, ...]]:
    """The language model's tensors, its modules' settings, and the folder's other parts.

    The tensors and the modules are named without a vision model's prefix.
    """
    entries = read_shards(source.folder)
    has_prefix = any(name.startswith(PREFIX) for name in entries)
    vision = vision_for(source.config)
    tower_class = vision.mlx if vision and vision.mlx else MlxTower
    language = {}
    other_parts = []
    for name, entry in entries.items():
        if has_prefix and not name.startswith(PREFIX):
            other_parts.append(name.partition(".")[0])
        else:
            language[tower_class.own_name(name)] = entry
    settings = source.config.get("quantization") or {}
    quantization = {tower_class.own_name(name): value for name, value in settings.items()}
    return Tensors(language, source.folder), quantization, tuple(dict.fromkeys(other_parts))
