"""A float file of llama.cpp's converter, as the layout of the file that we write.

`export.like` names that file. The load stage calls `lay_out_like`, which finds by value which of
the model's weights each matrix is made of, and leaves that in the store as `CONVERTED`. The export
(like_converted.py) then writes our quantized matrices, and copies all else from the file.
"""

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
GUESSED = (
    f"Which tensors of {KEY} are solved is a guess from their shapes. "
    "A run first finds them by their values."
)
# In the store, this comes before the name of a matrix that is none of the model's weights.
_ONLY_IN_THE_FILE = "gguf:"


@dataclass(frozen=True, eq=False)
class Converted:
    """The converter's file, and which of the model's weights each of its matrices is made of."""

    entries: Mapping[str, Entry]  # the file's tensors
    metadata: Metadata
    matches: Mapping[str, Match]  # by the names of the file's tensors
    table: Table  # of the model that it was matched with
    as_read: Mapping[str, Entry]  # that model's tensors, before any adapter or stage changed them
    is_guessed: bool  # the matches come from shapes alone, as in a plan

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @cached_property
    def unmatched(self) -> dict[str, Entry]:
        """The matrices that match no weight. They join the store, so that a scheme rounds them."""
        matrices = _float_matrices(self.entries)
        return {name: entry for name, entry in matrices.items() if name not in self.matches}

    @cached_property
    def matrices(self) -> tuple[TargetTensor, ...]:
        """The file's float matrices, matched or not, as a layout of the store's weights."""
        tensors = []
        for name, entry in _float_matrices(self.entries).items():
            if match := self.matches.get(name):
                tensors.append(match.tensor(name, entry.shape, self.table))
            else:
                tensors.append(_unmatched_tensor(name, entry))
        return tuple(tensors)

    def refuse_changes(self, store: Store) -> None:
        """Refuses a store with changes that the output would lose.

        What is not a matched matrix is taken from the file, which knows nothing of this job.
        """
        if model_of(store).table is not self.table:
            raise UserError(
                f"A stage has changed the model's shapes, and {KEY} has the old ones. {_SAVE_FIRST}"
            )
        if self.is_guessed:
            return
        followed = self._followed_weights(store)
        lost = []
        for info in self.table.weights:
            name = info.weight
            is_from_file = info.stack in ("language", "drafter") and name not in followed
            if is_from_file and store[name] is not self.as_read[name]:
                lost.append(name)
        if lost:
            raise UserError(
                f"An adapter, a rotation or a stage has changed {listed(lost, 'and', limit=2)}, "
                f"and the output would have the old values of {KEY}. {_SAVE_FIRST}"
            )

    def _followed_weights(self, store: Store) -> set[str]:
        """The weights whose changes reach the output: those that are matched for certain."""
        followed: set[str] = set()
        for tensor in self.matrices:
            match = self.matches.get(tensor.name)
            if match and match.is_certain:
                followed.update(info.weight for info in tensor.weights)
        embedding = self.table.embedding
        head = self.table.head
        if head and store[head.weight] is store[embedding.weight] and embedding.weight in followed:
            followed.add(head.weight)
        return followed


CONVERTED = Fact[Converted]("converted", "load")
_SAVE_FIRST = (
    "Leave that out, or save the changed model with export=hf quant=none, and convert that."
)


def lay_out_like(path: Path, store: Store, as_read: Store, exact: Store, ctx: Context) -> None:
    """Matches the converter's file with the model, and makes it the store's layout.

    `as_read` is the store before any adapter, and `exact` is that in the dtype of its files.
    """
    if path.is_dir():
        raise UserError(f"{KEY}={path} is a folder. Name the float GGUF file in it.")
    files = tuple(ctx.input(part) for part in parts_of(path))
    entries, metadata = open_parts(files)
    _refuse_unusable(path, entries, metadata, exact)

    model_files = model_of(exact).files
    stamps = tuple((file.absolute(), stamp(file)) for file in (*files, *model_files))
    question = _Question(stamps, path, entries, exact)
    work = Work[dict[str, Match] | None](
        "match", lambda: _matches(question), cost=Cost(comes_first=True)
    )
    # This is None in a plan, and for a model without weight files. A run does the work and plans
    # again, and then it is the work's result.
    matches = ctx.decided(work, None, caveats=[GUESSED]) if model_files else None
    is_guessed = matches is None
    if matches is None:
        from stages.formats.gguf.matching import guessed_matches

        matches = guessed_matches(_float_matrices(entries), exact)

    converted = Converted(
        entries=entries,
        metadata=metadata,
        matches=matches,
        table=model_of(as_read).table,
        as_read=dict(as_read),
        is_guessed=is_guessed,
    )
    CONVERTED.set(store, converted)
    MODEL.set(store, replace(model_of(store), is_laid_out_by_file=True))
    store |= {
        _ONLY_IN_THE_FILE + name: _as_one_matrix(entry)
        for name, entry in converted.unmatched.items()
    }


def _refuse_unusable(
    path: Path, entries: Mapping[str, Entry], metadata: Metadata, source: Store
) -> None:
    """Refuses a file that is no language model, or that has quantized what the source has not."""
    if "token_embd.weight" not in entries or "general.architecture" not in metadata:
        raise UserError(
            f"{KEY}={path} is no language model. Name the float file that the converter made of it."
        )
    has_published_experts = bool(published_experts(source))
    for name, entry in entries.items():
        is_published = has_published_experts and "_exps" in name
        if isinstance(entry, Blocks) and is_matrix_named(name) and not is_published:
            raise UserError(
                f"{KEY}={path} has {name} as {entry.type}. "
                "Name a float file, as from the converter's --outtype bf16. "
                "To take a quantized file's types, use quant.like."
            )


def _float_matrices(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Those of a file's tensors that are floats and can be quantized."""
    matrices = {}
    for name, entry in entries.items():
        if not isinstance(entry, Blocks) and len(entry.shape) > 1 and is_matrix_named(name):
            matrices[name] = entry
    return matrices


def _unmatched_tensor(name: str, entry: Entry) -> TargetTensor:
    """Describes a matrix that only the file has, which the store holds with just two axes."""
    shape = (math.prod(entry.shape[:-1]), entry.shape[-1])
    info = WeightInfo(
        _ONLY_IN_THE_FILE + name, shape, "linear", float_reason="no weight of the model"
    )
    return TargetTensor(
        name, layer_in(name), groups=((info,),), is_stacked=False, transforms=(View(entry.shape),)
    )


def _as_one_matrix(entry: Entry) -> Entry:
    from stages.formats.gguf.matching import matrices_in

    return concat(matrices_in(entry))


@dataclass(frozen=True)
class _Question:
    """What is to be matched. It compares by the files' stamps, so a sweep matches only once."""

    stamps: object  # of the file and of the model's
    path: Path = field(compare=False)
    entries: Mapping[str, Entry] = field(compare=False)
    source: Store = field(compare=False)


@lru_cache(maxsize=1)
def _matches(question: _Question) -> dict[str, Match]:
    """Matches the file's matrices layer by layer, and refuses a file of another model."""
    from stages.formats.gguf.matching import (
        LayerMatcher,
        tensors_by_layer,
        weights_by_layer,
        whole_matches,
    )
    from stages.formats.gguf.same_model import foreign_matrix, foreign_small_tensor

    source = question.source
    matrices = _float_matrices(question.entries)
    # Values are compared in the file's narrowest dtype, to which the converter has rounded them.
    coarsest = min((entry.dtype for entry in matrices.values()), key=lambda dtype: dtype.itemsize)
    weights = weights_by_layer(source)
    tensors = tensors_by_layer(question.entries)
    for number in range(model_of(source).table.sizes.layers):
        if number not in tensors:
            raise _another_model(question.path, f"has no layer {number}")

    matches: dict[str, Match] = {}
    for layer, layer_tensors in tensors.items():
        matcher = LayerMatcher(source, weights[layer], coarsest)
        matched = {}
        unmatched = {}
        small = {}
        for name, entry in layer_tensors.items():
            if name not in matrices:
                if not isinstance(entry, Blocks):
                    small[name] = entry
            elif match := matcher.match(name, entry):
                matched[name] = match
            else:
                unmatched[name] = entry
        unused = [source[info.weight] for info in weights[layer] if info not in matcher.used]
        foreign = foreign_matrix(unmatched, unused, coarsest) or foreign_small_tensor(small, unused)
        if foreign:
            finding = f"has values in {foreign} that the model does not have"
            raise _another_model(question.path, finding)
        matches |= whole_matches(matched, source)
    return matches


def _another_model(path: Path, finding: str) -> UserError:
    return UserError(
        f"{KEY}={path} {finding}, so it is of another model or revision. "
        "Convert this very one, without its adapter."
    )
