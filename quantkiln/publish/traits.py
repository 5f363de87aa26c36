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
    encodings = {
        store[info.weight]: encoding for info, encoding in encodings_of(store).items()
    }  # a tied one once
    layers = {}
    for name, count in Counter(map(str, encodings.values())).most_common():
        layers[name] = f"{count} {'matrix' if count == 1 else 'matrices'}"
    if kv := KV.get(store):
        layers["KV cache"] = str(kv.grid)
    return layers


def _prompt_format(model: Model) -> str | None:
    """A short chat as its template lays it out, with a system prompt if it takes one. None if it has no template."""
    try:
        tokenizer = model.tokenizer()
    except UserError:
        return None
    for chat in ([_SYSTEM, _QUESTION], [_QUESTION]):
        in_parts = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            for message in chat
        ]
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
