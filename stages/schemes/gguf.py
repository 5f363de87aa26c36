"""llama.cpp's block types, in its mixes."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.gguf_families import can_be_quantized, gguf_tensors, role_of
from stages.models.model import Model, is_tied, model_of
from stages.models.provenance import record
from stages.models.table import FusedSet, StoredTensor
from stages.numerics.block_types import BLOCK_TYPES, SUPER_BLOCK, BlockType, TypeName
from stages.schemes.gguf_mixes import Mix, fitting, type_in_mix
from stages.schemes.scheme import Effort, Rotating
from stages.schemes.selection import Sets, weight_count


@dataclass(frozen=True)
class GgufRule:
    """Another block type for the tensors that a glob matches, by GGUF's names or the source's. Later rules win."""

    match: str
    type: TypeName


@dataclass(frozen=True)
class Gguf(Rotating):
    type: Mix = "Q4_K_M"
    rules: tuple[GgufRule, ...] = ()
    effort: Effort = "full"

    def encodings(self, store: Store, ctx: Context) -> Sets:
        record(store, mix=self.type)
        ruled = {
            members: BLOCK_TYPES[rule.type]
            for rule in self.rules
            for members in self.matching(store, rule.match, "quant.rules")
        }
        for (first, *_), kind in ruled.items():
            if (other := fitting(kind, first.shape[1])) != kind:
                raise UserError(
                    f"quant.rules: {kind} needs a multiple of {SUPER_BLOCK} inputs, and {first.name} has "
                    f"{first.shape[1]}. Use {other}."
                )
        stored_tensors = _named_matrices(model_of(store), is_tied(store))
        wanted = {members: self._in_mix(stored, store) for stored in stored_tensors for members in stored.groups}
        wanted |= ruled
        sets = {members: fitting(kind, members[0].shape[1]) for members, kind in wanted.items()}
        if fallen := [members for members in sets if sets[members] != wanted[members]]:
            last, share = fallen[-1], weight_count(fallen) / weight_count(sets)
            ctx.warn(
                f"{share:.0%} of the weights have rows that are no multiple of {SUPER_BLOCK} "
                f"long. As in llama-quantize they get a larger type, such as {sets[last]} for {wanted[last]}."
            )
        return sets

    def matching(self, store: Store, pattern: str, key: str) -> list[FusedSet]:
        """Nothing is fused but what is one tensor of the file."""
        found = [
            members
            for stored, names in _named_matrices(model_of(store), is_tied(store)).items()
            if any(fnmatchcase(name, pattern) for name in (names[:2] if pattern.startswith("blk.") else names))
            for members in stored.groups
        ]
        if not found:
            example = next(
                stored.name
                for stored in _named_matrices(model_of(store), is_tied(store))
                if role_of(stored) == "ffn_down"
            )
            raise UserError(
                f"{key}: {pattern!r} matches no matrix. Patterns cover whole names, such as {example}"
                f"{', and a tied head is token_embd' * is_tied(store)}."
            )
        return found

    def _in_mix(self, stored: StoredTensor, store: Store) -> BlockType:
        role = "output" if role_of(stored) == "token_embd" and is_tied(store) else role_of(stored)
        return type_in_mix(self.type, role, stored.first.layer or 0, model_of(store).table.sizes, self.moves_weights)


@lru_cache(maxsize=1)  # a budget's recipe has a rule for each
def _named_matrices(model: Model, tied: bool) -> dict[StoredTensor, list[str]]:
    """GGUF's two names first, and then the source's."""
    return {
        stored: [
            stored.tensor,
            stored.name,
            *{name for info in stored.weights for name in (info.name, model.table.stored_names[info])},
        ]
        for stored in filter(can_be_quantized, gguf_tensors(model, tied))
    }
