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
    # Its declaration: the role of each tensor, which TensorRT-LLM's rank files need.
    rank_files: ClassVar[type[Architecture] | None] = None

    # Maps a model type that needs remote code to the type in transformers that computes the same.
    same_as: ClassVar[Mapping[str, str]] = {}
    is_always_tied: ClassVar[bool] = False  # engines take the embedding for its head
    # Whether engines read its quantized experts only in two forms: stacked as MXFP4, or as vLLM's
    # w13 (gate and up) and w2 (down) for each expert. They do not take gate, up and down apart.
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
    # A regular expression for the tower's weights whose outputs take the place of embeddings, or
    # are added to the residual stream. Without it, the stream is not rotated: the probe that checks
    # a rotation is text and runs no tower, so only a test of the family would show a mistake.
    projectors: ClassVar[str | None] = None
