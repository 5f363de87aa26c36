"""The layers that draft further tokens (MTP).

transformers does not run them, so they can only be rounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from stages.engines import ENGINES
from stages.engines.names import CT
from stages.models.model import Model
from stages.models.table import FusedSet, WeightInfo
from stages.schemes.selection import Sets
from stages.targets.layout import Spot, spot_of


def drafting_sets(model: Model, sets: Sets, excluded: Sequence[str]) -> Sets:
    """The drafter's sets that are quantized along with `sets`: all of them, or none.

    Engines call its modules by names of their own, which a config cannot list. So it is quantized
    only whole, and only where one encoding holds for all the layers.
    """
    if not model.table.stacks["drafter"] or not _is_known_to_load(model):
        return {}
    # The table has no fused sets for the drafter, so those of the last layer serve as the pattern.
    last = model.table.sizes.layers - 1
    last_sets = [members for members in model.table.fused_sets if members[0].layer == last]
    encodings = {encoding for members, encoding in sets.items() if members[0].layer is not None}
    if len(encodings) != 1 or not all(members in sets for members in last_sets):
        return {}
    (encoding,) = encodings
    if encoding.inputs == "static":  # nothing has observed the drafter's inputs
        return {}
    twins = _twins_in_drafter(model, last_sets)
    if any(_is_excluded(members, excluded) for members in twins):
        return {}
    return dict.fromkeys(twins, encoding)


def _is_known_to_load(model: Model) -> bool:
    """Whether some engine loads this family's drafter quantized, whatever the encoding.

    The engines are asked about the compressed-tensors format (`CT`).
    """
    return any(engine.knows(CT, "drafter", "", model.text_type) for engine in ENGINES.values())


def _twins_in_drafter(model: Model, last_sets: Sequence[FusedSet]) -> list[FusedSet]:
    """The drafting layers' sets that match the last layer's, or an empty list if any is missing.

    A `Spot` is a weight's layer, its name within the layer, and its expert. The drafting layers are
    numbered after the model's own, so a twin's spot differs only in its layer.
    """
    by_spot: dict[Spot, WeightInfo] = {}
    layers = set()
    for info in model.table.stacks["drafter"]:
        if spot := spot_of(model, info):
            by_spot[spot] = info
            if spot.layer and spot.layer >= model.table.sizes.layers:
                layers.add(spot.layer)

    twins = []
    for layer in sorted(layers):
        for members in last_sets:
            spots = [spot_of(model, info) for info in members]
            twin_spots = [spot._replace(layer=layer) for spot in spots if spot]
            if not all(spot in by_spot for spot in twin_spots):
                return []
            twins.append(tuple(by_spot[spot] for spot in twin_spots))
    return twins


def _is_excluded(members: FusedSet, globs: Sequence[str]) -> bool:
    for info in members:
        if any(fnmatchcase(info.name, glob) or fnmatchcase(info.weight, glob) for glob in globs):
            return True
    return False
