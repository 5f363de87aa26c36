"""A float file of llama.cpp's converter, as the layout of the file that we write."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from pipeline.context import Context
from pipeline.digest import stamp
from pipeline.entry import Entry, concat
from pipeline.errors import UserError, listed
from pipeline.store import Fact, Store
from pipeline.work import Cost, Work
from stages.formats.gguf.container import Blocks, open_parts, parts_of
from stages.formats.gguf.matches import Match, layer_in
from stages.formats.gguf.tensors import is_matrix_named
from stages.models.model import MODEL, model_of, published_experts
from stages.models.table import Table, WeightInfo
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import TargetTensor
from stages.targets.transforms import View

KEY = "export.like"
GUESSED = f"Which tensors of {KEY} are solved is a guess from their shapes. A run first finds them by their values."
_ONLY_IN_THE_FILE = (
    "gguf:"  # before the name, in the store, of a matrix that no weight of the model is
)


@dataclass(frozen=True, eq=False)
class Converted:
    entries: Mapping[str, Entry]
    metadata: Metadata
    matches: Mapping[str, Match]
    table: Table  # of the model that it was matched with
    as_read: Mapping[str, Entry]  # that model's tensors
    is_guessed: bool

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @cached_property
    def unmatched(self) -> dict[str, Entry]:
        """The file's other matrices. They join the store, so that a scheme rounds them."""
        return {
            name: entry
            for name, entry in _float_matrices(self.entries).items()
            if name not in self.matches
        }

    @cached_property
    def matrices(self) -> tuple[TargetTensor, ...]:
        tensors = []
        for name, entry in _float_matrices(self.entries).items():
            if match := self.matches.get(name):
                tensors.append(match.tensor(name, entry.shape, self.table))
                continue
            shape = math.prod(entry.shape[:-1]), entry.shape[-1]
            info = WeightInfo(
                _ONLY_IN_THE_FILE + name, shape, "linear", float_reason="no weight of the model"
            )
            tensors.append(
                TargetTensor(name, layer_in(name), ((info,),), False, (View(entry.shape),))
            )
        return tuple(tensors)

    def refuse_changes(self, store: Store) -> None:
        """What is not a matched matrix is taken from the file, which knows nothing of what this job has done."""
        if model_of(store).table is not self.table:
            raise UserError(
                f"A stage has changed the model's shapes, and {KEY} has the old ones. {_SAVE_FIRST}"
            )
        if self.is_guessed:
            return
        matched = [
            (self.matches[tensor.name], tensor)
            for tensor in self.matrices
            if tensor.name in self.matches
        ]
        followed = {
            info.weight for match, tensor in matched if match.is_certain for info in tensor.weights
        }
        embedding, head = self.table.embedding, self.table.head
        if head and store[head.weight] is store[embedding.weight] and embedding.weight in followed:
            followed.add(head.weight)
        of_the_file = (
            info.weight for info in self.table.weights if info.stack in ("language", "drafter")
        )
        if lost := [
            name
            for name in of_the_file
            if name not in followed and store[name] is not self.as_read[name]
        ]:
            raise UserError(
                f"An adapter, a rotation or a stage has changed {listed(lost, 'and', limit=2)}, and the output would "
                f"have the old values of {KEY}. {_SAVE_FIRST}"
            )


CONVERTED = Fact[Converted]("converted", "load")
_SAVE_FIRST = (
    "Leave that out, or save the changed model with export=hf quant=none, and convert that."
)


def lay_out_like(path: Path, store: Store, as_read: Store, exact: Store, ctx: Context) -> None:
    """`as_read` is the store before any adapter, and `exact` is that in the dtype of its files."""
    if path.is_dir():
        raise UserError(f"{KEY}={path} is a folder. Name the float GGUF file in it.")
    files = tuple(ctx.input(part) for part in parts_of(path))
    entries, metadata = open_parts(files)
    _refuse_unusable(path, entries, metadata, exact)
    inputs = (*files, *model_of(exact).files)
    question = _Question(
        tuple((file.absolute(), stamp(file)) for file in inputs), path, entries, exact
    )
    work = Work[dict[str, Match] | None](
        "match", lambda: _matches(question), cost=Cost(comes_first=True)
    )
    matches = ctx.decided(work, None, caveats=[GUESSED]) if model_of(exact).files else None
    is_guessed = matches is None
    if matches is None:
        from stages.formats.gguf.matching import guessed_matches

        matches = guessed_matches(_float_matrices(entries), exact)
    table = model_of(as_read).table
    CONVERTED.set(
        store, converted := Converted(entries, metadata, matches, table, dict(as_read), is_guessed)
    )
    MODEL.set(store, replace(model_of(store), is_laid_out_by_file=True))
    store |= {
        _ONLY_IN_THE_FILE + name: _as_one_matrix(entry)
        for name, entry in converted.unmatched.items()
    }


def _refuse_unusable(
    path: Path, entries: Mapping[str, Entry], metadata: Metadata, source: Store
) -> None:
    if "token_embd.weight" not in entries or "general.architecture" not in metadata:
        raise UserError(
            f"{KEY}={path} is no language model. Name the float file that the converter made of it."
        )
    for name, entry in entries.items():
        is_published = bool(published_experts(source)) and "_exps" in name
        if (
            isinstance(entry, Blocks)
            and name.endswith(".weight")
            and is_matrix_named(name)
            and not is_published
        ):
            raise UserError(
                f"{KEY}={path} has {name} as {entry.type}. Name a float file, as from the converter's --outtype bf16. "
                "To take a quantized file's types, use quant.like."
            )


def _float_matrices(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    floats = {name: entry for name, entry in entries.items() if not isinstance(entry, Blocks)}
    return {
        name: entry
        for name, entry in floats.items()
        if len(entry.shape) > 1 and is_matrix_named(name)
    }


def _as_one_matrix(entry: Entry) -> Entry:
    from stages.formats.gguf.matching import matrices_in

    return concat(matrices_in(entry))


@dataclass(frozen=True)
class _Question:
    """The points of a sweep ask the same one."""

    stamps: object  # of the file and of the model's
    path: Path = field(compare=False)
    entries: Mapping[str, Entry] = field(compare=False)
    source: Store = field(compare=False)


@lru_cache(maxsize=1)
def _matches(question: _Question) -> dict[str, Match]:
    from stages.formats.gguf.matching import (
        LayerMatcher,
        tensors_by_layer,
        weights_by_layer,
        whole_matches,
    )
    from stages.formats.gguf.same_model import foreign_matrix, foreign_small_tensor

    source, table = question.source, model_of(question.source).table
    all_matrices = _float_matrices(question.entries)
    dtype = min((entry.dtype for entry in all_matrices.values()), key=lambda dtype: dtype.itemsize)
    weights, tensors = weights_by_layer(source), tensors_by_layer(question.entries)
    if (
        absent := next((layer for layer in range(table.sizes.layers) if layer not in tensors), None)
    ) is not None:
        raise _another_model(question.path, f"has no layer {absent}")
    matches: dict[str, Match] = {}
    for layer, own in tensors.items():
        matcher = LayerMatcher(source, weights[layer], dtype)
        matrices = {name: entry for name, entry in own.items() if name in all_matrices}
        found = {
            name: match for name, entry in matrices.items() if (match := matcher.match(name, entry))
        }
        left = [source[info.weight] for info in weights[layer] if info not in matcher.used]
        unknown = {name: entry for name, entry in matrices.items() if name not in found}
        small = {
            name: entry
            for name, entry in own.items()
            if name not in matrices and not isinstance(entry, Blocks)
        }
        if foreign := foreign_matrix(unknown, left, dtype) or foreign_small_tensor(small, left):
            raise _another_model(
                question.path, f"has values in {foreign} that the model does not have"
            )
        matches |= whole_matches(found, source)
    return matches


def _another_model(path: Path, finding: str) -> UserError:
    return UserError(
        f"{KEY}={path} {finding}, so it is of another model or revision. Convert this very one, without its adapter."
    )
