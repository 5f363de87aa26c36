"""A model's family, and the tensors that a GGUF file makes of its weights."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.gguf.converted import CONVERTED
from stages.formats.gguf.tensors import is_matrix
from stages.models.model import Model, is_tied, model_of
from stages.targets.gguf_layout import CONVERTING, GgufLayout
from stages.targets.layout import TargetTensor


@lru_cache(maxsize=4)
def family_of(model: Model) -> tuple[GgufLayout, Any]:
    """The model's `GgufLayout`, and transformers' config of its language model.

    A family may have several layouts. Of those that fit the config, the last listed wins.
    """
    config = model.live_config().get_text_config()
    layouts = [kind() for kind in model.family.gguf]
    fitting = [layout for layout in layouts if layout.fits(config)]
    if not fitting:
        raise UserError(
            f"quantkiln has no GGUF layout of its own for a {model.model_type}. {CONVERTING}"
        )
    return fitting[-1], config


@lru_cache(maxsize=4)
def layout_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    layout, config = family_of(model)
    return layout.tensors(model, config, is_tied)


@lru_cache(maxsize=4)
def _family_matrices(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    return tuple(filter(is_matrix, layout_of(model, is_tied)))


def matrices_of(store: Store) -> tuple[TargetTensor, ...]:
    """The tensors that can be quantized.

    They are those of a converter's file if the job has one, and else those of the model's family.
    """
    if converted := CONVERTED.get(store):
        return converted.matrices
    return _family_matrices(model_of(store), is_tied(store))
