"""What goes into a language model's file, whichever way it was laid out."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.entry import Entry
from stages.engines.checkpoint_view import TextHabits
from stages.targets.gguf_rope import Metadata


@dataclass(frozen=True)
class Contents:
    architecture: str
    keys: Metadata  # its settings and its tokenizer
    tensors: dict[str, Entry]
    weights: list[str]  # the store's names for what those tensors hold
    habits: TextHabits  # what its tokenizer does in transformers, and may not do in an engine
    # Its special tokens strip the spaces beside them. llama.cpp does that only if general.name says
    # Phi-3, so the name must.
    is_phi: bool
