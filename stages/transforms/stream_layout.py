"""Which of a model's tensors read its residual stream, and which write to it, as far as their names tell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import spot_of

_FINAL_NORMS = ("norm.weight", "norm_f.weight")
# A layer's norms: before the block that mixes tokens, and before the MLP. A layer of one block has one.
_LAYER_NORMS = (
    ("input_layernorm.weight", "post_attention_layernorm.weight"),
    ("norm.weight", "norm.weight"),
)
_MLP = re.compile(r"mlp|moe")
_WRITERS = "o_proj|out_proj|down_proj|w2|output_linear|fc2_latent_proj"
_WRITER = re.compile(rf"\.({_WRITERS})(\.weight)?$")
_WRITERS_BIAS = re.compile(rf"\.({_WRITERS})[._]bias$")
_INNER_READER = re.compile(
    r"\.(q_b_proj|kv_b_proj)\."
)  # its input is no stream, even if it is as wide

_TOWER = re.compile(r"model\.(visual|vision_tower|vision_model|multi_modal_projector|connector)\.")
_DRAFTERS_OWN = (
    "fc.weight",
    "pre_fc_norm_embedding.weight",
    "pre_fc_norm_hidden.weight",
    "norm.weight",
)

Tensors = Mapping[str, WeightInfo]
"""By their names within a layer."""


@dataclass(frozen=True)
class Stream:
    """The names of tensors in the store."""

    readers: dict[str, list[str]] = field(
        default_factory=dict
    )  # [..., outputs, hidden], by the norm before them
    writers: list[str] = field(default_factory=list)  # [..., hidden, inputs]
    addends: list[str] = field(
        default_factory=list
    )  # [..., hidden]: the embedding, and the writers' biases


@dataclass(frozen=True)
class Drafter:
    """Layers that draft further tokens. They have a stream of their own, and share the embedding and head."""

    stream: Stream
    joiner: str  # [hidden, 2 * hidden]: it starts the stream from a token's embedding and the model's last state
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
    """None unless every norm of the stream comes before a block, and every tensor outside the layers is known."""
    try:
        return _layout(model)
    except _UnknownLayout:
        return None


def _layout(model: Model) -> StreamLayout:
    table = model.table
    hidden, depth = table.sizes.hidden, table.sizes.layers
    layers: dict[int | None, dict[str, WeightInfo]] = defaultdict(dict)
    stream = Stream(addends=[table.embedding.weight])
    for info in table.weights:
        if info in (table.embedding, table.head):
            continue
        if spot := spot_of(model, info):
            layers[spot.layer][
                spot.name if spot.expert is None else f"{spot.expert}.{spot.name}"
            ] = info
        else:
            _add_of_tower(stream, info, model)
    outside = layers.pop(None, {})
    final_norms = [outside[name].weight for name in _FINAL_NORMS if name in outside]
    if not table.head or len(outside) != 1 or not final_norms:
        raise _UnknownLayout
    stream.readers[final_norms[0]] = [table.head.weight]
    for index in range(depth):
        _add_layer(stream, layers.pop(index, {}), hidden)
    drafter = _drafter(layers, depth, hidden) if layers else None
    return StreamLayout(
        stream, final_norms[0], drafter, has_tower=any(map(_TOWER.match, table.shapes))
    )


def _add_of_tower(stream: Stream, info: WeightInfo, model: Model) -> None:
    projectors = model.vision and model.vision.projectors
    if not (projectors and _TOWER.match(info.weight)):
        raise _UnknownLayout
    if re.search(projectors, info.weight):
        (stream.writers if len(info.shape) == 2 else stream.addends).append(info.weight)


def _add_layer(stream: Stream, tensors: Tensors, hidden: int) -> None:
    norms = {
        name for name in tensors if "norm" in name and name.count(".") == 1
    }  # not those inside a block
    known = next((pair for pair in _LAYER_NORMS if set(pair) == norms), None)
    if known is None:
        raise _UnknownLayout
    mixer_norm, mlp_norm = (tensors[name].weight for name in known)
    stream.readers.update({mixer_norm: [], mlp_norm: []})
    for name, info in tensors.items():
        is_matrix = len(info.shape) > 1 and not name.endswith("bias")
        if _WRITERS_BIAS.search(name):
            stream.addends.append(info.weight)
        elif is_matrix and _WRITER.search(name) and info.shape[-2] == hidden:
            stream.writers.append(info.weight)
        elif is_matrix and info.shape[-1] == hidden and not _INNER_READER.search(name):
            stream.readers[mlp_norm if _MLP.search(name) else mixer_norm].append(info.weight)


def _drafter(layers: Mapping[int | None, Tensors], depth: int, hidden: int) -> Drafter:
    """What is outside its layers counts as a part of its first."""
    first = layers.get(depth, {})
    if not all(name in first for name in _DRAFTERS_OWN):
        raise _UnknownLayout
    stream = Stream()
    for tensors in layers.values():
        _add_layer(
            stream,
            {name: info for name, info in tensors.items() if name not in _DRAFTERS_OWN},
            hidden,
        )
    return Drafter(stream, *(first[name].weight for name in _DRAFTERS_OWN))
