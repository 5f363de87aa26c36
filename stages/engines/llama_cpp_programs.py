"""Asks the user's own llama.cpp for token ids and log-probabilities."""

from __future__ import annotations

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from stages.data.shipped import some_prose
from stages.engines.asking import engine_program, run_engine

# What tokenizers cut differently: digits, runs of spaces, contractions, and other scripts.
AWKWARD_TEXT = (
    "In 1905,  1234567 pots (3.14%) weren't   fired; WE'LL see.\n\n\tif x==10:\n        return  y \r\n"
    "Größe, naïve café, Привет мир, 窯で焼く, 🔥🏺 ١٢٣ — end"
)


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path  # of its programs
    seconds: float

    @staticmethod
    def at(path: Path | None, seconds: float) -> LlamaCpp:
        engine_program("llama-tokenize", path)
        return LlamaCpp(engine_program("llama-perplexity", path).parent, seconds)

    def token_ids(self, model: Path, text: str) -> list[int]:
        with tempfile.TemporaryDirectory() as name:
            log = self._run("llama-tokenize", model, text, Path(name), "--ids", "--no-escape")
        return list(json.loads(re.findall(r"^\[[\d, ]*\]$", log, re.MULTILINE)[-1]))

    def answer(self, model: Path, length: int, top: int, flags: str = "") -> dict[str, Any]:
        """The tokens of one window, and its likeliest next tokens from position "first" on. `flags` are the file's."""
        import numpy

        with tempfile.TemporaryDirectory() as name:
            exact = "--flash-attn off --cache-type-k f32 --cache-type-v f32 --chunks 1 --no-warmup"
            window = f"--ctx-size {length} --batch-size {length} --kl-divergence-base logits"
            self._run(
                "llama-perplexity",
                model,
                some_prose(),
                Path(name),
                *f"{flags} {exact} {window}".split(),
            )
            data = Path(name, "logits").read_bytes()
        length, vocab, _, *tokens = numpy.frombuffer(data, "<i4", 3 + length, offset=8).tolist()
        form = numpy.dtype([("scale", "<f4"), ("base", "<f4"), ("codes", "<u2", vocab + vocab % 2)])
        rows = []
        for row in numpy.frombuffer(data, form, offset=8 + 4 * (3 + length)):
            likeliest = numpy.argsort(row["codes"][:vocab])[-top:]
            likeliest = likeliest[
                row["codes"][likeliest] > 0
            ]  # the others are only known to be tiny
            rows.append(
                [
                    (int(token), float(row["base"] + row["scale"] * row["codes"][token]))
                    for token in likeliest
                ]
            )
        return {"tokens": tokens, "first": length // 2, "rows": rows}

    def _run(self, program: str, model: Path, text: str, folder: Path, *options: str) -> str:
        (folder / "text").write_bytes(text.encode())
        command: list[str | Path] = [
            self.folder / program,
            "--model",
            model.absolute(),
            "--file",
            "text",
            *options,
        ]
        code, log = run_engine("llama.cpp", command, folder, self.seconds)
        if code:
            lines = re.findall(r".*(?:error|ASSERT).*", log) or log.strip().splitlines()[-1:]
            raise UserError(
                f"llama.cpp does not run it: {program} ended with code {code}: {' '.join(lines[:1])[:400]}"
            )
        return log
