"""Which of a model's tensors read its residual stream and which write to it, told by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import spot_of

_FINAL_NORMS = ("norm.weight", "norm_f.weight")
# A layer's norms: before the block that mixes tokens, and before the MLP. A layer of one block has
# only one.
_LAYER_NORMS = (
    ("input_layernorm.weight", "post_attention_layernorm.weight"),
    ("norm.weight", "norm.weight"),
)
_MLP = re.compile(r"mlp|moe")
_WRITERS = "o_proj|out_proj|down_proj|w2|output_linear|fc2_latent_proj"
_WRITER = re.compile(rf"\.({_WRITERS})(\.weight)?$")
_WRITERS_BIAS = re.compile(rf"\.({_WRITERS})[._]bias$")
# These read a latent attention's compressed state and not the stream, even if that is as wide.
_INNER_READER = re.compile(r"\.(q_b_proj|kv_b_proj)\.")

_TOWER = re.compile(r"model\.(visual|vision_tower|vision_model|multi_modal_projector|connector)\.")
# Qwen's names for a drafter's tensors outside its layers, in the order of `Drafter`'s fields.
_DRAFTERS_OWN = (
    "fc.weight",
    "pre_fc_norm_embedding.weight",
    "pre_fc_norm_hidden.weight",
    "norm.weight",
)

Tensors = Mapping[str, WeightInfo]
"""A layer's tensors, by their names within it."""


@dataclass(frozen=True)
class Stream:
    """The tensors that touch one residual stream, by their names in the store."""

    # The weights that read it, [..., outputs, hidden], by the name of the norm before them.
    readers: dict[str, list[str]] = field(default_factory=dict)
    # The weights whose outputs are added to it: [..., hidden, inputs].
    writers: list[str] = field(default_factory=list)
    # What is added to it as it is, [..., hidden]: the embedding, and the writers' biases.
    addends: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Drafter:
    """Layers that draft further tokens.

    They have a stream of their own, and share the model's embedding and head.
    """

    stream: Stream
    # [hidden, 2 * hidden]: it starts the stream from a token's embedding and the model's last
    # state.
    joiner: str
    embedding_norm: str
    state_norm: str
    final_norm: str


@dataclass(frozen=True)
class StreamLayout:
    stream: Stream
    final_norm: str
    drafter: Drafter | None
    has_tower: bool


class _UnknownLayout(Exception):
    """Some tensor may have to do with the stream in a way that its name does not tell."""


def stream_layout(model: Model) -> StreamLayout | None:
    """Sorts the model's tensors by what they do with the stream.

    It returns None unless every norm of the stream comes before a block, and every tensor outside
    the layers is known.
    """
    try:
        return _layout(model)
    except _UnknownLayout:
        return None


def _layout(model: Model) -> StreamLayout:
    table = model.table
    hidden = table.sizes.hidden
    depth = table.sizes.layers
    stream = Stream(addends=[table.embedding.weight])

    layers: dict[int | None, dict[str, WeightInfo]] = defaultdict(dict)
    for info in table.weights:
        if info in (table.embedding, table.head):
            continue
        spot = spot_of(model, info)
        if spot is None:
            _add_of_tower(stream, info, model)
        elif spot.expert is None:
            layers[spot.layer][spot.name] = info
        else:
            layers[spot.layer][f"{spot.expert}.{spot.name}"] = info

    # Besides the embedding and the head, only the final norm may be outside the layers.
    outside = layers.pop(None, {})
    final_norms = [outside[name].weight for name in _FINAL_NORMS if name in outside]
    if not table.head or len(outside) != 1 or not final_norms:
        raise _UnknownLayout
    final_norm = final_norms[0]
    stream.readers[final_norm] = [table.head.weight]

    for index in range(depth):
        _add_layer(stream, layers.pop(index, {}), hidden)
    drafter = None
    if layers:  # those that are left come after the model's own
        drafter = _drafter(layers, depth, hidden)
    has_tower = any(_TOWER.match(name) for name in table.shapes)
    return StreamLayout(stream, final_norm, drafter, has_tower)


def _add_of_tower(stream: Stream, info: WeightInfo, model: Model) -> None:
    """Adds a tensor of the vision tower, if it is a projector's and so writes to the stream."""
    projectors = model.vision.projectors if model.vision else None
    if not projectors or not _TOWER.match(info.weight):
        raise _UnknownLayout
    if not re.search(projectors, info.weight):
        return
    if len(info.shape) == 2:
        stream.writers.append(info.weight)
    else:
        stream.addends.append(info.weight)


def _add_layer(stream: Stream, tensors: Tensors, hidden: int) -> None:
    """Adds those of a layer's tensors that read the stream or write to it."""
    mixer_norm, mlp_norm = _layer_norms(tensors)
    stream.readers[mixer_norm] = []
    stream.readers[mlp_norm] = []
    for name, info in tensors.items():
        is_matrix = len(info.shape) > 1 and not name.endswith("bias")
        if _WRITERS_BIAS.search(name):
            stream.addends.append(info.weight)
        elif is_matrix and _WRITER.search(name) and info.shape[-2] == hidden:
            stream.writers.append(info.weight)
        elif is_matrix and info.shape[-1] == hidden and not _INNER_READER.search(name):
            norm = mlp_norm if _MLP.search(name) else mixer_norm
            stream.readers[norm].append(info.weight)


def _layer_norms(tensors: Tensors) -> tuple[str, str]:
    """Returns the store's names for the norms before a layer's token mixer and before its MLP."""
    # A norm inside a block, such as self_attn.q_norm.weight, has more dots in its name. A layer
    # with any further norm of the stream, as Gemma 2 has after its blocks, matches no pair.
    norms = {name for name in tensors if "norm" in name and name.count(".") == 1}
    for mixer_norm, mlp_norm in _LAYER_NORMS:
        if norms == {mixer_norm, mlp_norm}:
            return tensors[mixer_norm].weight, tensors[mlp_norm].weight
    raise _UnknownLayout


def _drafter(layers: Mapping[int | None, Tensors], depth: int, hidden: int) -> Drafter:
    """Describes the drafter, whose layers are numbered from `depth` on.

    What is outside its layers counts as a part of its first.
    """
    first_layer = layers.get(depth, {})
    if not all(name in first_layer for name in _DRAFTERS_OWN):
        raise _UnknownLayout
    stream = Stream()
    for tensors in layers.values():
        inside = {name: info for name, info in tensors.items() if name not in _DRAFTERS_OWN}
        _add_layer(stream, inside, hidden)
    outside = [first_layer[name].weight for name in _DRAFTERS_OWN]
    return Drafter(stream, *outside)
