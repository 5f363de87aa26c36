"""A ReDrafter head as its trainers save it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.entry import Entry
from pipeline.errors import UserError, reading
from pipeline.files import read_json
from stages.formats.trtllm.names import DRAFTER
from stages.sources.weights import Tensors, open_weights


@dataclass(frozen=True)
class Drafter:
    """A small network that proposes the next tokens from a hidden state and a token's embedding."""

    hidden: int  # the hidden size of the model that it drafts for
    exit_dim: int  # the width of its own layers
    layers: int
    recurrent: bool  # it has the RNN's layers, rnn_u and rnn_w
    vocab: int
    tensors: dict[str, Entry]  # under the names of rank files


def drafter_files(folder: Path) -> tuple[Path, Path]:
    """The drafter's config file and its weight file."""
    config_file = folder / "config.json"
    for name in ("model.safetensors", "model.pt"):
        if (folder / name).is_file() and config_file.is_file():
            return config_file, folder / name
    raise UserError(
        f"drafter.path={folder} must hold config.json, and model.safetensors or model.pt."
    )


def read_drafter(config_file: Path, weights: Path) -> Drafter:
    entries = _under_usual_names(open_weights(weights))
    tensors = Tensors(entries, weights)
    with reading(config_file, "Restore the drafter's own file."):
        config = read_json(config_file)
        hidden = int(config["hidden_size"])
        width = int(config["exit_dim"])
        layers = int(config["num_draft_layers"])
        head = entries.get(f"lm_head.{layers}.weight")
        vocab = config.get("vocab_size")
        if not vocab:
            vocab = head.shape[0] if head else 0
        recurrent = bool(config.get("rnn", "rnn_u.weight" in entries))
    renamed = {}

    def take(name: str, source: str, rows: int, columns: int, bias: bool = True) -> None:
        """Moves the linear layer that is saved as `source` to its `name` in rank files."""
        renamed[f"{DRAFTER}{name}.weight"] = tensors.take(f"{source}.weight", (rows, columns))
        if bias:
            renamed[f"{DRAFTER}{name}.bias"] = tensors.take(f"{source}.bias", (rows,))

    if width != 2 * hidden:
        take("input_proj", "input_proj", width, 2 * hidden)
    for layer in range(layers):
        take(f"layers.{layer}.linear", f"lm_head.{layer}.linear", width, width)
    take("lm_head", f"lm_head.{layers}", vocab, width, bias=False)
    if recurrent:
        take("rnn_u", "rnn_u", hidden, hidden)
        take("rnn_w", "rnn_w", hidden, hidden, bias=False)
    # This refuses any saved tensor that was not taken.
    tensors.finish()
    return Drafter(hidden, width, layers, recurrent, vocab, renamed)


def _under_usual_names(saved: dict[str, Entry]) -> dict[str, Entry]:
    """Gives one spelling to the names that trainers spell in several ways.

    A tensor whose usual name is taken already keeps the name that it was saved under.
    """
    entries = {}
    for name, entry in saved.items():
        usual = re.sub(r"^(lm_heads?\.0|lm_heads?|0)\.(?=\d)", "lm_head.", name)
        usual = re.sub(r"^input_projs\.", "input_proj.", usual)
        entries[name if usual in entries else usual] = entry
    return entries
