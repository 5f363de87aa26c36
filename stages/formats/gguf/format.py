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
from stages.formats.gguf.container import (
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
    has_adapter_tokenizer,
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

MMPROJ = "mmproj.gguf"  # the file of a vision tower and its projector
# The keys that are copied to the output when the source is itself a GGUF file.
_KEPT = re.compile(
    r"tokenizer\."
    r"|general\.(?!architecture|file_type|quanti|alignment)"
    r"|.*\.(pooling_type|n_deepstack)"
)


@dataclass(frozen=True)
class GgufFile(LaidOutFormat):
    """`export=gguf`. docs/keys.md describes its options.

    The tensors are laid out by the model's family or, with `like`, as in a float file of
    llama.cpp's converter. The load stage reads that file, and leaves it in the store as
    `CONVERTED`.
    """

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
        model = model_of(store)
        shapes = []
        if tower := self._tower(model):
            shapes += [tensor.shape for tensor in tower.layout()]
        if converted := CONVERTED.get(store):
            shapes += [weight_shape(entry) for entry in converted.entries.values()]
        else:
            shapes += [tensor.shape for tensor in self._language_model(model, model.table.tied)]
        return sum(math.prod(shape) for shape in shapes)

    def check(self, store: Store) -> None:
        super().check(store)
        if converted := CONVERTED.get(store):
            converted.refuse_changes(store)
            if not self.drafter:
                raise UserError(
                    "export.like has its own layers. "
                    "Leave out export.drafter, and convert with --no-mtp."
                )
        elif self.like:
            raise UserError(
                "The recipe's load stage does not know of export.like. "
                "Give it like: ${export.like}."
            )
        else:
            family_of(model_of(store))  # refuses a family that has no layout
        for weight in _distinct_weights(store):
            if not exact_type(weight):
                ordered = " with a g_idx" if "g_idx" in weight.parts else ""
                raise UserError(
                    f"No block type of GGUF holds {weight.encoding}{ordered} exactly. "
                    "Quantize the float model with recipe=gguf."
                )

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        tower = self._tower(model_of(store))
        if tower and self.vision == "Q8_0":
            return in_q8_0(tower, store)
        return {}

    def write(self, store: Store, to: Destination) -> CheckpointView:
        model = whole_model_of(store)
        store = store.copy()  # what is recorded below is true of this checkpoint alone
        warn = to.ctx.warn
        _warn_of_larger_types(store, warn)
        tower = self._tower(model)
        if self.vision is not True and not tower_of(model):
            warn("This model has no vision tower that GGUF holds, so export.vision had no effect.")

        converted = CONVERTED.get(store)
        if converted:
            contents = like_contents(converted, store, to.ctx)
        else:
            contents = self._contents(store, tower, warn)
        kept = list(contents.weights)
        if tower:
            kept += weights_in(tower.layout())
        record_left_out(store, kept, to.ctx)

        metadata = self._metadata(store, contents)
        limit = self.max_shard_gb * 1e9 if self.max_shard_gb else None
        files = in_parts("model", metadata, contents.tensors, limit)
        if tower:
            rounded = self.as_stored(store)
            forget_floats(store, rounded)
            with_rounded = Store({**store, **rounded}, store.facts)
            files[MMPROJ] = (tower.metadata(), tower_tensors(tower, with_rounded))
        for name, (keys, entries) in files.items():
            to.ctx.save_tensors(to.path(name), entries, partial(gguf_container, keys))
        if self.imatrix:
            _save_imatrix(store, to)
        to.ctx.save(to.path(MODELFILE), modelfile(list(files), metadata))

        return CheckpointView(
            self.name,
            store,
            Layout(),
            tensors=contents.tensors,
            files=list(files),
            family=model.model_type if tower else model.text_type,
            habits=with_template(contents.habits, metadata),
            is_converted=bool(converted),
            expert_bytes=expert_bytes(contents.tensors),
        )

    def _tower(self, model: Model) -> GgufTower | None:
        return tower_of(model) if self.vision else None

    def _language_model(self, model: Model, tied: bool) -> list[TargetTensor]:
        """The family's tensors, with the layers that draft further tokens if those are wanted."""
        layout = layout_of(model, tied)
        if self.drafter:
            return list(layout)
        return [tensor for tensor in layout if (tensor.layer or 0) < model.table.sizes.layers]

    def _contents(
        self, store: Store, tower: GgufTower | None, warn: Callable[[str], None]
    ) -> Contents:
        """Lays the language model out by its family."""
        model = model_of(store)
        tied = is_tied(store)
        layout = self._language_model(model, tied)
        if not self.drafter and len(layout) == len(layout_of(model, tied)):
            warn(
                "This model has no drafting layer that GGUF holds, so export.drafter had no effect."
            )
        settings = dict(settings_for(model, tied, warn))
        if tower:
            settings |= tower.text_settings()
        blocks = max(tensor.layer or 0 for tensor in layout) + 1
        if blocks != settings["block_count"]:  # the further ones draft tokens
            settings[DRAFTS] = blocks - settings["block_count"]
            settings["block_count"] = blocks

        tensors = {}
        for name in gguf_rope.TENSORS:  # settings that a file holds as tensors
            if name in settings:
                tensors[name] = Entry.of(torch.tensor(settings.pop(name)))
        for tensor in layout:
            tensors[tensor.name] = in_file(tensor, store)

        family, _ = family_of(model)
        settings |= about.pooling(model)
        keys = {f"{family.architecture}.{key}": value for key, value in settings.items()}
        kept = _kept_keys(store)
        tokens = _vocabulary_to_add(model, kept)
        for warning in tokens.warnings:
            warn(warning)
        keys |= about.without_private_text(kept) | tokens.keys
        return Contents(
            architecture=family.architecture,
            keys=keys,
            tensors=tensors,
            weights=weights_in(layout),
            habits=tokens.habits,
            is_phi=tokens.is_phi,
        )

    def _metadata(self, store: Store, contents: Contents) -> Metadata:
        """All the keys of the language model's file, in the order in which they are written."""
        provenance = provenance_of(store)
        metadata = {
            "general.architecture": contents.architecture,
            "general.type": "model",
            "general.file_type": _file_type(provenance.mix, contents.tensors),
            "general.quantization_version": 2,
            **about.description(provenance),
            **about.sampling(model_of(store)),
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
        if file.suffix.lower() != ".gguf":
            return None
        entries, _ = open_gguf(file)
        return entries

    @classmethod
    def read(cls, source: Source) -> Store:
        files = cls.files(source)
        entries, metadata = open_parts(files)
        if LAYOUT in metadata:  # we wrote it with export.like
            return read_matrices(source, entries, metadata)
        families = [source.family] if source.family else built_in(Family)
        family, settings = settings_in(metadata, entries, families)
        shapes = {name: weight_shape(entry) for name, entry in entries.items()}
        config = config_for(family, settings, shapes)
        model = source.model(source.declaration(config), config, _stored_dtype(entries))
        # The class and the dtype are known only now that the model is described.
        config["architectures"] = [type(model.empty()).__name__]
        config["dtype"] = dtype_name(model.dtype)

        drafting = _past_last_layer(entries, settings["block_count"])
        unread = ["the layers that draft further tokens"] if drafting else []
        unread += [tower.name for tower in towers_beside(files[0])]
        model = replace(model, source_config=config | special_ids(metadata), unread=tuple(unread))
        refuse_unmodelled(settings, model)

        tensors = Tensors(entries, files[0])
        dtype = None if source.dtype == "auto" else model.dtype
        weights = read_weights(layout_of(model, model.table.tied), tensors, dtype)
        store = as_store(weights, model)
        may_be_left = [*gguf_rope.TENSORS, *family.unread]
        if f"{family.architecture}.{DRAFTS}" in metadata:
            may_be_left += drafting
        tensors.finish(may_be_left)
        METADATA.set(store, metadata)
        return store

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        if model_of(store).is_laid_out_by_file:
            return with_read_matrices(store, source)
        return aligned(store, source)


def _warn_of_larger_types(store: Store, warn: Callable[[str], None]) -> None:
    """Warns of each encoding whose block type has more bits or smaller groups than it needs."""
    for weight in _distinct_weights(store):
        kind = exact_type(weight)
        encoding = weight.encoding
        if kind and (kind.grid.bits, kind.group) != (encoding.grid.bits, encoding.group):
            warn(
                f"{encoding} is stored as {kind}: exactly, but in more bytes. Consider recipe=gguf."
            )


def _kept_keys(store: Store) -> Metadata:
    """The keys that are taken over from the GGUF file that the store was read from, if any."""
    metadata = METADATA.get(store) or {}
    kept = {key: value for key, value in metadata.items() if _KEPT.match(key)}
    if has_adapter_tokenizer(model_of(store)):
        return {key: value for key, value in kept.items() if not key.startswith("tokenizer.")}
    return kept


def _vocabulary_to_add(model: Model, kept: Metadata) -> Vocabulary:
    """The model's vocabulary, or an empty one.

    It is empty if the kept keys have one, or if a plan is made from a config without other files.
    """
    has_only_config = not tokenizer_files(model.companions) and not model.files
    if "tokenizer.ggml.tokens" in kept or has_only_config:
        return Vocabulary({}, TextHabits(), is_phi=about.is_named_phi(kept), warnings=[])
    return vocabulary(model)


def _usual_name(store: Store, kept: str | None) -> str | None:
    """The model's name if the user gives none.

    `kept` is the general.name of the GGUF file that was read or, with export.like, of the
    converter's. It is used unless this run has merged an adapter.
    """
    provenance = provenance_of(store)
    is_fine_tuned_here = any(path.name == ADAPTER_CONFIG for path in FILES_READ.get(store) or ())
    if kept and not is_fine_tuned_here:
        return kept
    return provenance.model_name(provenance.source or kept)


def _save_imatrix(store: Store, to: Destination) -> None:
    """Saves the float model's importance matrix, for llama-quantize and that model's own file."""
    # The provenance has this flag if the weights were rounded with quant.imatrix.
    if provenance_of(store).imatrix:
        raise UserError(
            "export.imatrix would run the model, and quant.imatrix has one. "
            "Add export.imatrix=false."
        )
    # The quantize stage leaves this fact, with the store as it was before quantizing.
    floats = FLOAT_MODEL.require(store)
    refuse_rounding_twice(floats.store)
    refuse_transformed(floats.store, "export.imatrix")
    model = model_of(floats.store)
    samples = SAMPLES.require(floats.store)
    matrices = matrices_of(floats.store)
    measured = [tensor for tensor in matrices if is_measured(tensor, model.table.sizes.layers)]
    if is_tied(floats.store):
        measured = [tensor for tensor in measured if tensor.first is not model.table.head]
    lay_out = partial(gguf_container, imatrix_metadata(samples.most, samples.length))
    entries = imatrix_tensors(measured, floats.measured_inputs())
    to.ctx.save_tensors(to.path(IMATRIX), entries, lay_out)


def _first_parts(place: Path) -> list[Path]:
    """The file that is named or, in a folder, each that starts a language model."""
    if place.is_file():
        return [place]
    first_parts = []
    for path in listing(place, "*"):
        if path.suffix.lower() != ".gguf" or not path.is_file():
            continue
        if path in towers_beside(path) or is_imatrix(path.name):
            continue
        if parts_of(path)[0] == path:
            first_parts.append(path)
    return first_parts


def _stored_dtype(entries: Mapping[str, Entry]) -> str:
    """The dtype of a file's first tensor of 16-bit floats, or float32 if it has none."""
    for entry in entries.values():
        if entry.dtype.itemsize == 2:
            return dtype_name(entry.dtype)
    return "float32"


def _past_last_layer(entries: Mapping[str, Entry], layers: int) -> list[str]:
    """The names of the tensors in blocks after the model's layers, which draft further tokens."""
    names = []
    for name in entries:
        block = re.match(r"blk\.(\d+)", name)
        if block and int(block[1]) >= layers:
            names.append(name)
    return names


def _distinct_weights(store: Store) -> list[Quantized]:
    """One quantized weight for each encoding and length of row."""
    examples = {}
    for weight in store.values():
        if isinstance(weight, Quantized):
            examples[weight.encoding, weight.shape[1]] = weight
    return list(examples.values())


def _file_type(mix: str | None, tensors: Mapping[str, Entry]) -> int:
    """The value of general.file_type: the mix or, without one, the type that most weights have.

    A mix is one of llama-quantize's presets, such as Q4_K_M.
    """
    from gguf import LlamaFileType

    counts = Counter[str]()
    for entry in tensors.values():
        counts[type_of(entry)] += math.prod(weight_shape(entry))
    commonest, _ = counts.most_common(1)[0]
    name = mix or commonest
    if commonest == "MXFP4":
        name = "MXFP4_MOE"
    for label in (f"MOSTLY_{name}", f"MOSTLY_{name}_M"):
        if label in LlamaFileType.__members__:
            return int(LlamaFileType[label])
    return int(LlamaFileType.ALL_F32)
