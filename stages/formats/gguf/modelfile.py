"""The Modelfile by which Ollama imports a model. Ollama reads neither the file's chat template nor how it samples."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from stages.formats.gguf.container import Metadata

_PARAMETERS = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty",
}  # fmt: skip
_TEXT, _DATE = "\ue000", "\ue001"  # from Unicode's private area, so no template has them
_TEMPLATE = (
    "{{ $later := false }}{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}{{ range .Messages }}"
    '{{ if eq .Role "assistant" }}%s{{ .Content }}{{ else if eq .Role "user" }}{{ if $later }}%s{{ end }}'
    "{{ .Content }}{{ $later = true }}{{ end }}{{ end }}%s"
)


def modelfile(files: Sequence[str], metadata: Metadata, template: str | None) -> bytes:
    given = {own: metadata.get(f"general.sampling.{name}") for name, own in _PARAMETERS.items()}
    lines = [f"FROM ./{name}" for name in files] + [f'TEMPLATE """{template}"""'] * bool(template)
    lines += [f"PARAMETER {name} {value:g}" for name, value in given.items() if isinstance(value, int | float)]
    return "".join(f"{line}\n" for line in lines).encode()


def go_template(metadata: Metadata) -> str | None:
    """Puts between a chat's messages what the Jinja template is seen to. None if that depends on more than roles."""
    try:
        (start, end), chat = _between(metadata, "user"), _between(metadata, "user assistant user assistant user")
        _, to_assistant, to_user, *_ = chat
        if chat != [start, *[to_assistant, to_user] * 2, end]:
            return None
    except Exception:  # a template may raise anything
        return None
    try:
        before, after, _ = _between(metadata, "system user")
    except Exception:  # it has no such role, so the text goes before the user's
        before, after = start, "\n\n"
    return _TEMPLATE % tuple(map(_literal, (before, after, start, to_assistant, to_user, end)))


def _between(metadata: Metadata, roles: str) -> list[str]:
    from transformers.utils.chat_template_utils import render_jinja_template

    own = {key.rpartition(".")[2]: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    tokens = {key[:-3]: own["tokens"][own[key]] for key in ("bos_token_id", "eos_token_id") if key in own}
    template = re.sub(r"strftime_now\s*\([^)]*\)", f'"{_DATE}"', own["chat_template"])
    # A vision model's template may take only a list of parts.
    for content in (_TEXT, [{"type": "text", "text": _TEXT}]):
        chat = [{"role": role, "content": content} for role in roles.split()]
        (text,), _ = render_jinja_template([chat], chat_template=template, add_generation_prompt=True, **tokens)
        if _TEXT in text:
            break
    return str(text).removeprefix(tokens.get("bos_token", "") if own.get("add_bos_token") else "").split(_TEXT)


def _literal(text: str) -> str:
    """As Go's quoted strings, so that it stays text."""
    quoted = (json.dumps(each, ensure_ascii=False).replace('\\"', "\\u0022") for each in re.split(_DATE, text))
    return "{{ currentDate }}".join(f"{{{{ {each} }}}}" for each in quoted)
