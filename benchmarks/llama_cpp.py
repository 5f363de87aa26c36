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
# For both sides. llama-quantize's rounding of a tied table would be most of its error.
FINE_TABLE = "quant.rules=[{match:token_embd,type:Q8_0}]"
PEERS_FINE_TABLE = "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"


def call(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


@dataclass(frozen=True)
class LlamaCpp:
    floats: Path  # the model as a GGUF file
    folder: Path  # for what is made of it, which is kept for the next time

    def quantized(self, mix: str, text: Path, windows: int = 64, *options: str) -> Path:
        """With an importance matrix of the text's first windows, the head's inputs included."""
        self.folder.mkdir(exist_ok=True)
        file = self.folder / f"{mix}{'-table' * bool(options)}.gguf"
        if not self.imatrix.exists():
            call(*self.imatrix_command(text, windows))
        if not file.exists():
            call(*self.quantize_command(mix, self.imatrix, file, *options))
        return file

    @property
    def imatrix(self) -> Path:
        return self.folder / "importance.gguf"

    def imatrix_command(self, text: Path, windows: int) -> list[object]:
        flags = "--no-ppl", "--process-output", "--parse-special"
        return _reading("llama-imatrix", self.floats, text, windows, *flags, "-o", self.imatrix)

    def quantize_command(self, mix: str, imatrix: Path, file: Path, *options: str) -> list[object]:
        return [
            PROGRAMS / "llama-quantize",
            "--imatrix",
            imatrix,
            *options,
            self.floats,
            file,
            mix,
            THREADS,
        ]

    def kl(self, file: Path, text: Path) -> float:
        self.folder.mkdir(exist_ok=True)
        base = "--kl-divergence-base", self.folder / f"{text.stem}.logits"
        if not base[1].exists():
            call(*_reading("llama-perplexity", self.floats, text, WINDOWS, *base))
        for _ in range(3):  # now and then its last lines are lost
            printed = call(
                *_reading("llama-perplexity", file, text, WINDOWS, *base, "--kl-divergence")
            )
            if found := re.search(r"Mean\s+KLD:\s+(\S+)", printed):
                return float(found[1])
        raise RuntimeError(f"llama-perplexity gave no KL for {file}.")


def _reading(program: str, model: Path, text: Path, windows: int, *more: object) -> list[object]:
    return [
        PROGRAMS / program,
        "-m",
        model,
        "-f",
        text,
        "-c",
        512,
        "--chunks",
        windows,
        "-t",
        THREADS,
        *more,
    ]
