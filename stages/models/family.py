"""What is known of a family of models, besides what transformers tells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from stages.models.architecture import Architecture


class Family:
    """A language model's traits, and its layout in each format that has one of its own.

    All are optional.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # in config.json, or in its text_config
    # Subclasses of GgufLayout. Of those that fit a model, the last is taken.
    gguf: ClassVar[Sequence[type[Any]]] = ()
    mlx: ClassVar[type[Any] | None] = None  # a subclass of MlxLayout
    rank_files: ClassVar[type[Architecture] | None] = None

    # For a model type that brings code of its own, the type that computes the same.
    same_as: ClassVar[Mapping[str, str]] = {}
    is_always_tied: ClassVar[bool] = False  # engines take the embedding for its head
    # Whether engines read its experts quantized only as MXFP4, or as w13 and w2.
    keeps_experts_stacked: ClassVar[bool] = False

    def tokenizer(self, files: Mapping[str, Path]) -> Any:
        """Builds the family's own tokenizer, or returns None if transformers reads those files."""
        return None

    def runnable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config as transformers must be given it."""
        model_type = config["model_type"]
        return {**config, "model_type": self.same_as.get(model_type, model_type)}


class Vision:
    """The traits and layouts of the model around a language model that sees pictures."""

    model_types: ClassVar[tuple[str, ...]] = ()  # in config.json
    processor: ClassVar[tuple[str, str]]  # its package among transformers' models, and its class
    gguf: ClassVar[type[Any] | None] = None  # a subclass of GgufTower
    mlx: ClassVar[type[Any] | None] = None  # a subclass of MlxTower
    # Matches the layers whose outputs take the place of embeddings, or are added to the stream.
    # Without it, the stream is not rotated: no text runs a tower, so only a test of the family
    # would show a mistake.
    projectors: ClassVar[str | None] = None
