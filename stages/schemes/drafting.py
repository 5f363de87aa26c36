"""The layers that draft further tokens (MTP). transformers does not run them, so they can only be rounded."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from stages.engines import ENGINES
from stages.engines.names import CT, form_of
from stages.models.model import Model
from stages.models.table import FusedSet
from stages.schemes.selection import Sets
from stages.targets.layout import spot_of


def drafting_sets(model: Model, sets: Sets, excluded: Sequence[str]) -> Sets:
    """Each is built as the last layer is. Engines call its modules by names of their own, which a config cannot
    list, so it is quantized only whole, and only where one encoding holds for all the layers.
    """
    table, last = model.table, model.table.sizes.layers - 1
    spots = {spot: info for info in table.stacks["drafter"] if (spot := spot_of(model, info))}
    if not (layers := sorted({spot.layer for spot in spots if spot.layer and spot.layer > last})):
        return {}
    encodings = {each for members, each in sets.items() if members[0].layer is not None}
    twins = [members for members in table.fused_sets if members[0].layer == last]
    if len(encodings) != 1 or not all(members in sets for members in twins):
        return {}
    (encoding,) = encodings
    is_read = any(
        engine.knows(CT, "drafter", form_of(encoding), model.text_type)
        for engine in ENGINES.values()
    )
    if not is_read or encoding.inputs == "static":  # nothing has observed their inputs
        return {}
    found: list[FusedSet] = []
    for layer in layers:
        for members in twins:
            places = [
                spot._replace(layer=layer) for info in members if (spot := spot_of(model, info))
            ]
            if not all(place in spots for place in places):
                return {}
            found.append(tuple(spots[place] for place in places))
    names = (name for members in found for info in members for name in (info.name, info.weight))
    return (
        {}
        if any(fnmatchcase(name, glob) for name in names for glob in excluded)
        else dict.fromkeys(found, encoding)
    )
