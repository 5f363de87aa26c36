"""llama-quantize as a peer, and llama-perplexity as the judge of both sides' files."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from common import HERE

PROGRAMS = HERE.parent / ".engines/llama_cpp/bin"
THREADS = os.getenv("OMP_NUM_THREADS") or str(os.cpu_count())
WINDOWS = 16


def call(program: str, *words: object) -> str:
    return subprocess.run([PROGRAMS / program, *map(str, words)], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class LlamaCpp:
    floats: Path  # the model as a GGUF file
    folder: Path  # for what is made of it, which is kept for the next time

    def quantized(self, mix: str, text: Path, windows: int = 64, *options: str) -> Path:
        """With an importance matrix from the first windows of the text, the head's inputs included."""
        self.folder.mkdir(exist_ok=True)
        matrix, file = self.folder / "importance.gguf", self.folder / f"{mix}{'-table' * bool(options)}.gguf"
        if not matrix.exists():
            flags = "--no-ppl", "--process-output", "--parse-special"
            self._read("llama-imatrix", self.floats, text, windows, *flags, "-o", matrix)
        if not file.exists():
            call("llama-quantize", "--imatrix", matrix, *options, self.floats, file, mix, THREADS)
        return file

    def kl(self, file: Path, text: Path) -> float:
        self.folder.mkdir(exist_ok=True)
        base = "--kl-divergence-base", self.folder / f"{text.stem}.logits"
        if not base[1].exists():
            self._read("llama-perplexity", self.floats, text, WINDOWS, *base)
        for _ in range(3):  # now and then its last lines are lost
            printed = self._read("llama-perplexity", file, text, WINDOWS, *base, "--kl-divergence")
            if found := re.search(r"Mean\s+KLD:\s+(\S+)", printed):
                return float(found[1])
        raise RuntimeError(f"llama-perplexity gave no KL for {file}.")

    def _read(self, program: str, model: Path, text: Path, windows: int, *more: object) -> str:
        return call(program, "-m", model, "-f", text, "-c", 512, "--chunks", windows, "-t", THREADS, *more)
