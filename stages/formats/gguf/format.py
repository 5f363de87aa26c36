"""The GGUF files' writer and reader."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from pipeline.entry import Entry
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.options import Location, Positive
from pipeline.ranks import Layout
from pipeline.store import Store
from pipeline.system import listing
from pipeline.tensorfile import dtype_name
from stages.data.samples import SAMPLES
from stages.engines.checkpoint_view import CheckpointView, TextHabits
from stages.families import built_in
from stages.formats.format import Destination, Source, forget_floats, record_left_out
from stages.formats.gguf import about
from stages.formats.gguf.comparison import METADATA, aligned
from stages.formats.gguf.container import (  # fmt: skip
    gguf_container,
    in_parts,
    open_gguf,
    open_parts,
    parts_of,
    towers_beside,
    type_of,
    weight_shape,
)
from stages.formats.gguf.contents import Contents
from stages.formats.gguf.converted import CONVERTED
from stages.formats.gguf.go_template import with_template
from stages.formats.gguf.imatrix import (
    imatrix_metadata,
    imatrix_tensors,
    is_measured,
    refuse_transformed,
)
from stages.formats.gguf.layout import family_of, layout_of, matrices_of
from stages.formats.gguf.like_converted import (
    LAYOUT,
    like_contents,
    read_matrices,
    with_read_matrices,
)
from stages.formats.gguf.modelfile import MODELFILE, modelfile
from stages.formats.gguf.scheme import MENU
from stages.formats.gguf.settings import (
    DRAFTS,
    config_for,
    refuse_unmodelled,
    settings_for,
    settings_in,
)
from stages.formats.gguf.tensors import exact_type, expert_bytes, in_file, read_weights
from stages.formats.gguf.towers import in_q8_0, tower_of, tower_tensors
from stages.formats.gguf.vocabulary import Vocabulary, special_ids, vocabulary
from stages.formats.laid_out import LaidOutFormat, as_store
from stages.models.family import Family
from stages.models.model import (
    FILES_READ,
    Model,
    is_tied,
    model_of,
    refuse_rounding_twice,
    whole_model_of,
)
from stages.models.provenance import provenance_of
from stages.numerics.quantized import Quantized
from stages.schemes.solved_weights import FLOAT_MODEL
from stages.sources.adapter import CONFIG as ADAPTER_CONFIG
from stages.sources.companions import IMATRIX, is_imatrix, tokenizer_files
from stages.sources.weights import Tensors
from stages.targets import gguf_rope
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import GgufTower
from stages.targets.layout import TargetTensor, weights_in

MMPROJ = "mmproj.gguf"
# What a file that is made from another keeps of it.
_KEPT = re.compile(
    r"tokenizer\.|general\.(?!architecture|file_type|quanti|alignment)|.*\.(pooling_type|n_deepstack)"
)


@dataclass(frozen=True)
class GgufFile(LaidOutFormat):
    max_shard_gb: Positive | None = 200.0  # which the Hub advises as the most for a file
    model_name: str | None = None
    vision: bool | Literal["Q8_0"] = True
    drafter: bool = True
    imatrix: bool = False
    like: Location = None

    name = "gguf"
    usual_engine = "llama_cpp"
    menu = MENU
    kv_flag = "llama.cpp's --cache-type-k"

    # Writing.

    def parameters(self, store: Store) -> int:
        model, tower = model_of(store), self._tower(model_of(store))
        shapes = [tensor.shape for tensor in tower.layout()] if tower else []
        if converted := CONVERTED.get(store):
            shapes += map(weight_shape, converted.entries.values())
        else:
            shapes += (tensor.shape for tensor in self._language_model(model, model.table.tied))
        return sum(map(math.prod, shapes))

    def check(self, store: Store) -> None:
        super().check(store)
        if converted := CONVERTED.get(store):
            converted.refuse_changes(store)
            if not self.drafter:
                raise UserError(
                    "export.like has its own layers. Leave out export.drafter, and convert with --no-mtp."
                )
        elif self.like:
            raise UserError(
                "The recipe's load stage does not know of export.like. Give it like: ${export.like}."
            )
        else:
            family_of(model_of(store))
        for weight in _distinct_weights(store):
            if not exact_type(weight):
                raise UserError(
                    f"No block type of GGUF holds {weight.encoding}{' with a g_idx' * ('g_idx' in weight.parts)} "
                    "exactly. Quantize the float model with recipe=gguf."
                )

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        tower = self._tower(model_of(store))
        return in_q8_0(tower, store) if tower and self.vision == "Q8_0" else {}

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model, warn, store = whole_model_of(store), to.ctx.warn, store.copy()
        for weight in _distinct_weights(store):
            kind, encoding = exact_type(weight), weight.encoding
            if kind and (kind.grid.bits, kind.group) != (encoding.grid.bits, encoding.group):
                warn(
                    f"{encoding} is stored as {kind}: exactly, but in more bytes. Consider recipe=gguf."
                )
        tower, converted = self._tower(model), CONVERTED.get(store)
        if self.vision is not True and not tower_of(model):
            warn("This model has no vision tower that GGUF holds, so export.vision had no effect.")
        contents = (
            like_contents(converted, store, to.ctx)
            if converted
            else self._contents(store, tower, warn)
        )
        record_left_out(
            store, [*contents.weights, *weights_in(tower.layout() if tower else ())], to.ctx
        )
        tensors, habits, metadata = (
            contents.tensors,
            contents.habits,
            self._metadata(store, contents),
        )
        files = in_parts("model", metadata, tensors, self.max_shard_gb and self.max_shard_gb * 1e9)
        if tower:
            forget_floats(store, rounded := self.as_stored(store))
            files[MMPROJ] = (
                tower.metadata(),
                tower_tensors(tower, Store({**store, **rounded}, store.facts)),
            )
        for name, (keys, entries) in files.items():
            to.ctx.save_tensors(to.path(name), entries, partial(gguf_container, keys))
        if self.imatrix:
            _save_imatrix(store, to)
        to.ctx.save(to.path(MODELFILE), modelfile(list(files), metadata))
        habits = with_template(habits, metadata)
        family = model.model_type if tower else model.text_type
        return CheckpointView(
            self.name,
            store,
            Layout(),
            tensors=tensors,
            files=list(files),
            family=family,
            habits=habits,
            is_converted=bool(converted),
            expert_bytes=expert_bytes(tensors),
        )

    def _tower(self, model: Model) -> GgufTower | None:
        return tower_of(model) if self.vision else None

    def _language_model(self, model: Model, tied: bool) -> list[TargetTensor]:
        return [
            each
            for each in layout_of(model, tied)
            if self.drafter or (each.layer or 0) < model.table.sizes.layers
        ]

    def _contents(
        self, store: Store, tower: GgufTower | None, warn: Callable[[str], None]
    ) -> Contents:
        """By the model's family."""
        model, tied = model_of(store), is_tied(store)
        layout = self._language_model(model, tied)
        if not self.drafter and len(layout) == len(layout_of(model, tied)):
            warn(
                "This model has no drafting layer that GGUF holds, so export.drafter had no effect."
            )
        settings = settings_for(model, tied, warn) | (tower.text_settings() if tower else {})
        if drafts := max(tensor.layer or 0 for tensor in layout) + 1 - settings["block_count"]:
            settings |= {DRAFTS: drafts, "block_count": settings["block_count"] + drafts}
        tensors = {
            name: Entry.of(torch.tensor(settings.pop(name)))
            for name in gguf_rope.TENSORS
            if name in settings
        }
        tensors |= {tensor.name: in_file(tensor, store) for tensor in layout}
        architecture, own_files = (
            family_of(model)[0].architecture,
            tokenizer_files(model.companions),
        )
        keys = {
            f"{architecture}.{key}": value
            for key, value in (settings | about.pooling(model)).items()
        }
        kept = {
            key: value for key, value in (METADATA.get(store) or {}).items() if _KEPT.match(key)
        }
        if any(
            model.folder not in path.parents for path in own_files.values()
        ):  # an adapter has brought them
            kept = {key: value for key, value in kept.items() if not key.startswith("tokenizer.")}
        if "tokenizer.ggml.tokens" in kept or not (
            own_files or model.files
        ):  # a plan needs no tokens
            tokens = Vocabulary({}, TextHabits(), about.is_named_phi(kept), [])
        else:
            tokens = vocabulary(model)
        for warning in tokens.warnings:
            warn(warning)
        keys |= about.without_private_text(kept) | tokens.keys
        return Contents(
            architecture, keys, tensors, weights_in(layout), tokens.habits, tokens.is_phi
        )

    def _metadata(self, store: Store, contents: Contents) -> Metadata:
        model, done = model_of(store), provenance_of(store)
        metadata = {
            "general.architecture": contents.architecture,
            "general.type": "model",
            "general.file_type": _file_type(done.mix, contents.tensors),
            "general.quantization_version": 2,
            **about.description(done),
            **about.sampling(model),
            **contents.keys,
        }
        name = self.model_name or _usual_name(store, metadata.get("general.name"))
        return about.named(metadata, name, self.parameters(store), contents.is_phi)

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        return not (source.folder / "config.json").exists() and bool(_first_parts(source.folder))

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        first, *others = _first_parts(source.folder)
        if others:
            names = listed((path.name for path in (first, *others)), "and")
            raise UserError(f"{source.folder} has {names}. Name one of those files.")
        return parts_of(first)

    @classmethod
    def tensors_in(cls, file: Path) -> dict[str, Entry] | None:
        return open_gguf(file)[0] if file.suffix.lower() == ".gguf" else None

    @classmethod
    def read(cls, source: Source) -> Store:
        entries, metadata = open_parts(files := cls.files(source))
        if LAYOUT in metadata:
            return read_matrices(source, entries, metadata)
        family, settings = settings_in(
            metadata, entries, [source.family] if source.family else built_in(Family)
        )
        config = config_for(
            family, settings, {name: weight_shape(entry) for name, entry in entries.items()}
        )
        narrow = (
            dtype_name(entry.dtype) for entry in entries.values() if entry.dtype.itemsize == 2
        )
        model = source.model(source.declaration(config), config, next(narrow, "float32"))
        config |= {
            "architectures": [type(model.empty()).__name__],
            "dtype": dtype_name(model.dtype),
        }
        past = [
            n
            for n in entries
            if (at := re.match(r"blk\.(\d+)", n)) and int(at[1]) >= settings["block_count"]
        ]
        unread = ["the layers that draft further tokens"] * bool(past) + [
            each.name for each in towers_beside(files[0])
        ]
        model = replace(model, source_config=config | special_ids(metadata), unread=tuple(unread))
        refuse_unmodelled(settings, model)
        tensors, table = Tensors(entries, files[0]), model.table
        dtype = None if source.dtype == "auto" else model.dtype
        store = as_store(read_weights(layout_of(model, table.tied), tensors, dtype), model)
        tensors.finish(
            [
                *gguf_rope.TENSORS,
                *family.unread,
                *past * (f"{family.architecture}.{DRAFTS}" in metadata),
            ]
        )
        METADATA.set(store, metadata)
        return store

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        return (
            with_read_matrices(store, source)
            if model_of(store).is_laid_out_by_file
            else aligned(store, source)
        )


def _usual_name(store: Store, kept: str | None) -> str | None:
    """`kept` is that of the GGUF file that was read. It holds unless this run has merged an adapter."""
    done = provenance_of(store)
    is_fine_tuned_here = any(path.name == ADAPTER_CONFIG for path in FILES_READ.get(store) or ())
    return kept if kept and not is_fine_tuned_here else done.model_name(done.source or kept)


def _save_imatrix(store: Store, to: Destination) -> None:
    """Of the float model, so that llama-quantize can take it with that model's own GGUF file."""
    if provenance_of(store).imatrix:
        raise UserError(
            "export.imatrix would run the model, and quant.imatrix has one. Add export.imatrix=false."
        )
    floats = FLOAT_MODEL.require(store)
    refuse_rounding_twice(floats.store)
    refuse_transformed(floats.store, "export.imatrix")
    model, samples = model_of(floats.store), SAMPLES.require(floats.store)
    matrices = matrices_of(floats.store)
    measured = [tensor for tensor in matrices if is_measured(tensor, model.table.sizes.layers)]
    if is_tied(floats.store):
        measured = [tensor for tensor in measured if tensor.first is not model.table.head]
    lay_out = partial(gguf_container, imatrix_metadata(samples.most, samples.length))
    to.ctx.save_tensors(
        to.path(IMATRIX), imatrix_tensors(measured, floats.measured_inputs()), lay_out
    )


def _first_parts(place: Path) -> list[Path]:
    """The file that is named or, in a folder, each that starts a language model."""
    if place.is_file():
        return [place]
    files = (
        path for path in listing(place, "*") if path.suffix.lower() == ".gguf" and path.is_file()
    )
    return [
        path
        for path in files
        if path not in towers_beside(path)
        and not is_imatrix(path.name)
        and parts_of(path)[0] == path
    ]


def _distinct_weights(store: Store) -> list[Quantized]:
    quantized = (each for each in store.values() if isinstance(each, Quantized))
    return list({(each.encoding, each.shape[1]): each for each in quantized}.values())


def _file_type(mix: str | None, tensors: Mapping[str, Entry]) -> int:
    """Only a label. Without a mix, it is the type that most weights have."""
    from gguf import LlamaFileType

    counts = Counter[str]()
    for entry in tensors.values():
        counts[type_of(entry)] += math.prod(weight_shape(entry))
    most, labels = counts.most_common(1)[0][0], LlamaFileType.__members__
    name = "MXFP4_MOE" if most == "MXFP4" else mix or most
    return int(
        labels.get(f"MOSTLY_{name}") or labels.get(f"MOSTLY_{name}_M") or LlamaFileType.ALL_F32
    )
