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

PROMPTS = 16


@dataclass(frozen=True)
class Ollama:
    program: Path
    seconds: float

    @staticmethod
    def at(path: Path | None, seconds: float) -> Ollama:
        return Ollama(engine_program("ollama", path), seconds)

    @contextmanager
    def serving(
        self, files: Sequence[Path], modelfile: str = "", variables: Mapping[str, str] | None = None
    ) -> Iterator[Server]:
        """It copies the files into its store, which is among the temporary files.

        `modelfile` has the lines that follow those of the files.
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
                server = Server(
                    "Ollama", f"http://{host}", self.seconds, process=process, log=Path(home, "log")
                )
                server.wait_until_ready("api/version")
                self._create(files, modelfile, Path(home, "client"), environment)
                yield server

    def _create(
        self, files: Sequence[Path], modelfile: str, folder: Path, environment: Mapping[str, str]
    ) -> None:
        """An output's own Modelfile could name any file or remote model, so it is not used."""
        folder.mkdir()
        sources = ""
        for number, file in enumerate(files):
            link(file.absolute(), folder / f"{number}.gguf")
            sources += f"FROM ./{number}.gguf\n"
        (folder / "Modelfile").write_bytes((sources + modelfile).encode())
        code, log = run_engine(
            "Ollama", [self.program, "create", MODEL], folder, self.seconds, environment
        )
        if code:
            raise UserError(
                f"Ollama does not import it: {log.rpartition('Error: ')[2].strip()[:400]}"
            )

    def answer(
        self, files: Sequence[Path], tokenizer: Any, length: int, top: int
    ) -> dict[str, Any]:
        """It takes and gives only text, and scores no token of a prompt, so it gets one for each position."""
        ids = _by_text(tokenizer)
        whole = tokenizer(some_prose(), return_offsets_mapping=True)
        tokens, rows = whole.input_ids[:length], []
        options = {"num_predict": 1, "temperature": 0, "num_ctx": 2 * length}
        with self.serving(files) as server:
            for count in range(length - PROMPTS + 1, length + 1):
                prompt = some_prose()[: whole.offset_mapping[count - 1][1]]
                reply = call(
                    server,
                    "generate",
                    prompt=prompt,
                    raw=True,
                    logprobs=True,
                    top_logprobs=20,
                    options=options,
                )
                is_same = tokenizer(prompt).input_ids == tokens[:count]
                if is_same and (found := reply.get("prompt_eval_count", count)) != count:
                    raise UserError(
                        f"Ollama cuts a text into {found} tokens, and the tokenizer into {count}."
                    )
                likeliest = (
                    reply["logprobs"][0]["top_logprobs"]
                    if is_same and reply.get("logprobs")
                    else ()
                )
                rows.append(
                    [
                        (ids[each["token"]], each["logprob"])
                        for each in likeliest
                        if each["token"] in ids
                    ][:top]
                )
        if not any(rows):
            raise UserError(
                "Ollama gave no log-probabilities for tokens that can be told by their text."
            )
        return {"tokens": tokens, "first": length - PROMPTS, "rows": rows}


def call(server: Server, path: str, **fields: Any) -> dict[str, Any]:
    """A request in Ollama's own protocol."""
    return server.request(f"api/{path}", {"model": MODEL, "stream": False, **fields})


def _by_text(tokenizer: Any) -> dict[str, int]:
    """The tokens that no other reads like. SentencePiece has most letters twice: once more as a byte."""
    tokens = tokenizer.get_vocab()
    if tokenizer.backend_tokenizer.model.byte_fallback:
        texts = [
            chr(int(each[3:5], 16)) if re.fullmatch("<0x..>", each) else each.replace("\u2581", " ")
            for each in tokens
        ]
    else:
        texts = tokenizer.batch_decode([[number] for number in tokens.values()])
    counts = Counter(texts)
    return {
        text: number
        for text, number in zip(texts, tokens.values(), strict=True)
        if counts[text] == 1 and "\ufffd" not in text
    }
