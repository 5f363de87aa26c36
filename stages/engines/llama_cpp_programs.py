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
# `verify` compares llama.cpp's token ids for this text with those of the model's tokenizer.
AWKWARD_TEXT = (
    "In 1905,  1234567 pots (3.14%) weren't   fired; WE'LL see.\n\n\tif x==10:\n        return  "
    "y \r\n"
    "Größe, naïve café, Привет мир, 窯で焼く, 🔥🏺 ١٢٣ — end"
)


@dataclass(frozen=True)
class LlamaCpp:
    """The user's llama-tokenize and llama-perplexity."""

    folder: Path  # of its programs
    seconds: float  # that one run may take

    @staticmethod
    def at(path: Path | None, seconds: float) -> LlamaCpp:
        """Finds both programs in or near `path` or, without one, on PATH."""
        engine_program("llama-tokenize", path)
        return LlamaCpp(engine_program("llama-perplexity", path).parent, seconds)

    def token_ids(self, model: Path, text: str) -> list[int]:
        with tempfile.TemporaryDirectory() as name:
            log = self._run("llama-tokenize", model, text, Path(name), "--ids", "--no-escape")
        lists_of_ids = re.findall(r"^\[[\d, ]*\]$", log, re.MULTILINE)
        return list(json.loads(lists_of_ids[-1]))

    def answer(self, model: Path, length: int, top: int, flags: str = "") -> dict[str, Any]:
        """The tokens of one window, and its likeliest next tokens from position "first" on.

        `flags` are those that the file must be served with.
        """
        # The answer is compared with our own, so the KV cache must add no rounding of its own.
        exact = "--flash-attn off --cache-type-k f32 --cache-type-v f32 --chunks 1 --no-warmup"
        window = f"--ctx-size {length} --batch-size {length} --kl-divergence-base logits"
        options = f"{flags} {exact} {window}".split()
        with tempfile.TemporaryDirectory() as name:
            self._run("llama-perplexity", model, some_prose(), Path(name), *options)
            data = Path(name, "logits").read_bytes()
        return _read_logits(data, length, top)

    def _run(self, program: str, model: Path, text: str, folder: Path, *options: str) -> str:
        """Runs one of the programs on a text, in the folder, and gives what it printed."""
        (folder / "text").write_bytes(text.encode())
        command: list[str | Path] = [self.folder / program, "--model", model.absolute()]
        command += ["--file", "text", *options]
        code, log = run_engine("llama.cpp", command, folder, self.seconds)
        if code:
            errors = re.findall(r".*(?:error|ASSERT).*", log)
            last_line = log.strip().splitlines()[-1:]
            reason = " ".join(errors[:1] or last_line)[:400]
            raise UserError(
                f"llama.cpp does not run it: {program} ended with code {code}: {reason}"
            )
        return log


def _read_logits(data: bytes, length: int, top: int) -> dict[str, Any]:
    """Turns the file that --kl-divergence-base writes into an answer.

    After its magic, the file has int32s: the window's length, the vocabulary's size, the count of
    windows, and the tokens. Then comes a row for each position in the window's second half, in
    which a token's log-probability is base + scale * code.
    """
    import numpy

    magic_bytes = 8
    header = numpy.frombuffer(data, "<i4", count=3 + length, offset=magic_bytes)
    length, vocab, _, *tokens = header.tolist()
    padded_vocab = vocab + vocab % 2
    row_type = numpy.dtype([("scale", "<f4"), ("base", "<f4"), ("codes", "<u2", padded_vocab)])
    rows = []
    for row in numpy.frombuffer(data, row_type, offset=magic_bytes + 4 * (3 + length)):
        codes = row["codes"]
        likeliest = []
        for token in numpy.argsort(codes[:vocab])[-top:]:
            if codes[token] > 0:  # the others are only known to be tiny
                likeliest.append((int(token), float(row["base"] + row["scale"] * codes[token])))
        rows.append(likeliest)
    return {"tokens": tokens, "first": length // 2, "rows": rows}
