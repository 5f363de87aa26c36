"""The second file of a vision model, with its tower and projector."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.entry import Entry
from pipeline.files import read_json
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.settings import differences
from stages.formats.gguf.tensors import in_file, is_matrix
from stages.models.model import Model
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.lazy_rounding import rounded
from stages.numerics.rounding import Rounding
from stages.sources.companions import PROCESSOR_CONFIGS
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import GgufTower


def tower_of(model: Model) -> GgufTower | None:
    """The model's vision tower as llama.cpp holds it.

    It is None if that form is not known, or if no processor says how pictures are scaled.
    """
    if model.table.lacks_tower or not (model.vision and model.vision.gguf):
        return None
    for name in PROCESSOR_CONFIGS:
        settings = read_json(model.companions[name]) if name in model.companions else {}
        processor = settings.get("image_processor", settings)
        if "image_mean" in processor:
            tower: GgufTower = model.vision.gguf(model, processor)
            return tower
    return None


def tower_tensors(tower: GgufTower, store: Store) -> dict[str, Entry]:
    """The tensors of the tower's file."""
    tensors = {tensor.name: in_file(tensor, store) for tensor in tower.layout()}
    tensors |= tower.further_tensors(store)
    for name, entry in tensors.items():
        if any(part in name for part in tower.in_float32):
            tensors[name] = entry.to(torch.float32)
    return tensors


def in_q8_0(tower: GgufTower, store: Store) -> dict[str, Entry]:
    """Rounds the tower's linear layers whose rows fill whole blocks. The others stay floats."""
    rounding = Rounding(BLOCK_TYPES["Q8_0"])
    weights: dict[str, Entry] = {}
    for tensor in tower.layout():
        info = tensor.first
        is_linear = info.kind == "linear" and is_matrix(tensor)
        if is_linear and info.shape[1] % rounding.encoding.group == 0:
            weights[info.weight] = rounded([store[info.weight]], rounding)[0]
    return weights


def tower_problems(tower: GgufTower, keys: Metadata) -> Iterator[str]:
    """How the keys of a tower's file differ from those that the source's tower would get."""
    wanted = tower.metadata()
    return differences({key: keys.get(key) for key in wanted}, wanted)
