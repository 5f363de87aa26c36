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
    habits: TextHabits
    is_phi: bool  # llama.cpp must find that in its name, to cut its texts rightly
