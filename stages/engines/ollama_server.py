"""Asks the user's own Ollama, started on the loopback interface with a store of its own."""

from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.system import link
from stages.data.shipped import some_prose
from stages.engines.asking import engine_program, run_engine, started
from stages.engines.server import LOOPBACK, MODEL, Server, free_port

PROMPTS = 16  # the positions that `Ollama.answer` asks about


@dataclass(frozen=True)
class Ollama:
    """The user's ollama program, and the seconds that each of its steps may take."""

    program: Path
    seconds: float

    @staticmethod
    def at(path: Path | None, seconds: float) -> Ollama:
        return Ollama(engine_program("ollama", path), seconds)

    @contextmanager
    def serving(
        self, files: Sequence[Path], modelfile: str = "", variables: Mapping[str, str] | None = None
    ) -> Iterator[Server]:
        """Starts a server, and imports the GGUF files into it as one model.

        It copies the files into its store, which is among the temporary files. `modelfile` has the
        lines that follow those of the files.
        """
        host = f"{LOOPBACK}:{free_port()}"
        with tempfile.TemporaryDirectory() as home:
            environment = {
                **os.environ,
                **(variables or {}),
                "HOME": home,
                "USERPROFILE": home,
                "OLLAMA_HOST": host,
                "OLLAMA_MODELS": f"{home}/models",
                "OLLAMA_NO_CLOUD": "1",
            }
            with started([self.program, "serve"], Path(home), environment) as process:
                log = Path(home, "log")
                server = Server("Ollama", f"http://{host}", self.seconds, process=process, log=log)
                server.wait_until_ready("api/version")
                self._create(files, modelfile, Path(home, "client"), environment)
                yield server

    def _create(
        self, files: Sequence[Path], modelfile: str, folder: Path, environment: Mapping[str, str]
    ) -> None:
        """Imports the files, with a Modelfile that is written here.

        An output's own Modelfile could name any file or remote model, so it is not used.
        """
        folder.mkdir()
        sources = ""
        for number, file in enumerate(files):
            link(file.absolute(), folder / f"{number}.gguf")
            sources += f"FROM ./{number}.gguf\n"
        (folder / "Modelfile").write_bytes((sources + modelfile).encode())
        command: list[str | Path] = [self.program, "create", MODEL]
        code, log = run_engine("Ollama", command, folder, self.seconds, environment)
        if code:
            reason = log.rpartition("Error: ")[2].strip()[:400]
            raise UserError(f"Ollama does not import it: {reason}")

    def answer(
        self, files: Sequence[Path], tokenizer: Any, length: int, top: int
    ) -> dict[str, Any]:
        """The tokens of one text, and its likeliest next tokens from position "first" on.

        Ollama takes and gives only text, and scores no token of a prompt, so it gets one prompt for
        each position.
        """
        ids = _by_text(tokenizer)
        whole = tokenizer(some_prose(), return_offsets_mapping=True)
        tokens = whole.input_ids[:length]
        options = {"num_predict": 1, "temperature": 0, "num_ctx": 2 * length}
        rows: list[list[tuple[int, float]]] = []
        with self.serving(files) as server:
            for count in range(length - PROMPTS + 1, length + 1):
                _, end = whole.offset_mapping[count - 1]
                prompt = some_prose()[:end]
                reply = call(
                    server,
                    "generate",
                    prompt=prompt,
                    raw=True,
                    logprobs=True,
                    top_logprobs=20,
                    options=options,
                )
                if tokenizer(prompt).input_ids != tokens[:count]:
                    rows.append([])  # by itself, this part of the text is cut into other tokens
                    continue
                its_count = reply.get("prompt_eval_count", count)
                if its_count != count:
                    raise UserError(
                        f"Ollama cuts a text into {its_count} tokens, "
                        f"and the tokenizer into {count}."
                    )
                rows.append(_likeliest(reply, ids)[:top])
        if not any(rows):
            raise UserError(
                "Ollama gave no log-probabilities for tokens that can be told by their text."
            )
        return {"tokens": tokens, "first": length - PROMPTS, "rows": rows}


def call(server: Server, path: str, **fields: Any) -> dict[str, Any]:
    """A request in Ollama's own protocol."""
    return server.request(f"api/{path}", {"model": MODEL, "stream": False, **fields})


def _likeliest(reply: Mapping[str, Any], ids: Mapping[str, int]) -> list[tuple[int, float]]:
    """The id and the log-probability of each next token in a reply that its text identifies."""
    if not reply.get("logprobs"):
        return []
    likeliest = []
    for candidate in reply["logprobs"][0]["top_logprobs"]:
        if candidate["token"] in ids:
            likeliest.append((ids[candidate["token"]], candidate["logprob"]))
    return likeliest


def _by_text(tokenizer: Any) -> dict[str, int]:
    """The ids of the tokens that no other reads like, by their text.

    SentencePiece has most letters twice: once more as a byte.
    """
    vocab = tokenizer.get_vocab()
    if tokenizer.backend_tokenizer.model.byte_fallback:
        texts = [_sentencepiece_text(token) for token in vocab]
    else:
        texts = tokenizer.batch_decode([[token_id] for token_id in vocab.values()])
    counts = Counter(texts)
    ids = {}
    for text, token_id in zip(texts, vocab.values(), strict=True):
        is_broken = "\ufffd" in text  # it has a part of a character
        if counts[text] == 1 and not is_broken:
            ids[text] = token_id
    return ids


def _sentencepiece_text(token: str) -> str:
    """How a token reads. SentencePiece writes a byte as <0x41>, and has a mark for a space."""
    if byte := re.fullmatch("<0x(..)>", token):
        return chr(int(byte[1], 16))
    return token.replace("\u2581", " ")
