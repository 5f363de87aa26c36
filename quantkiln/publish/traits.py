"""What a card says of a checkpoint that only its files can tell."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.checkpoint import FORMATS
from stages.formats.gguf.container import open_parts
from stages.formats.gguf.tensors import expert_bytes
from stages.models.kv_scales import KV
from stages.models.kv_size import KvSize
from stages.models.model import Model, encodings_of, model_of

_QUESTION = {"role": "user", "content": "{prompt}"}
_SYSTEM = {"role": "system", "content": "{system_prompt}"}


@dataclass(frozen=True)
class Traits:
    layers: dict[str, str]  # what is quantized, and how
    kv: KvSize
    positions: int
    expert_bytes: int  # of a GGUF file
    prompt_format: str | None

    @staticmethod
    def of(store: Store, format_name: str) -> Traits:
        model = model_of(store)
        format = next(format for format in FORMATS if format.name == format_name)
        return Traits(
            layers=_layers(store),
            kv=format.kv_size(store),
            positions=model.positions,
            expert_bytes=expert_bytes(open_parts(model.files)[0]) if format_name == "gguf" else 0,
            prompt_format=_prompt_format(model),
        )


def _layers(store: Store) -> dict[str, str]:
    """Counts the matrices of each encoding, the commonest first, and names the KV cache's grid."""
    # These are by entry, so that a tied weight counts once.
    encodings = {store[info.weight]: encoding for info, encoding in encodings_of(store).items()}
    layers = {}
    for name, count in Counter(map(str, encodings.values())).most_common():
        layers[name] = f"{count} {'matrix' if count == 1 else 'matrices'}"
    if kv := KV.get(store):
        layers["KV cache"] = str(kv.grid)
    return layers


def _in_parts(message: dict[str, str]) -> dict[str, object]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _prompt_format(model: Model) -> str | None:
    """Lays out a short chat with the model's template, and returns None if it has none.

    The chat has a system prompt if the template takes one.
    """
    try:
        tokenizer = model.tokenizer()
    except UserError:
        return None
    for chat in ([_SYSTEM, _QUESTION], [_QUESTION]):
        in_parts = [_in_parts(message) for message in chat]
        for messages in (chat, in_parts):  # a vision model's template may take only parts
            try:
                text = tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            except Exception:  # a template is a program, and may raise anything
                continue
            if _QUESTION["content"] in text:
                return str(text)
    return None
