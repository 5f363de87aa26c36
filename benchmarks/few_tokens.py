"""Q4_K_M from few tokens, on three draws of the shipped text: beside llama-quantize, and with more
samples.

usage: few_tokens.py MODEL FLOAT_GGUF TEXTS WORK_FOLDER
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from common import row, table
from llama_cpp import LlamaCpp
from score import scores
from transformers import AutoTokenizer

import quantkiln
from stages.data import shipped
from stages.data.samples import Sample
from stages.data.sampling import Sampler

SEEDS, FEW, MORE = (0, 1, 2), 3, 9


def ours(written: int, samples: int, seed: int, folder: Path) -> Path:
    """As if the shipped text ran out after `written` samples."""
    job = {"model.path": model, "data.samples": samples, "seed": seed, "evaluate.enabled": False}
    rest = {"output": folder / "out", "overwrite": True, "cache.enabled": False}
    with patch.object(shipped, "calibration_samples", return_value=drawn(written, seed)):
        return quantkiln.run("gguf", job | rest, quiet=True).output / "model.gguf"


def theirs(samples: list[Sample], folder: Path) -> Path:
    """It cuts the text into tokens anew, and drops a window that comes out short, so a little more
    follows.
    """
    text = folder / "samples.txt"
    text.write_text(
        "".join(tokenizer.decode(sample.ids) for sample in [*samples, samples[0]]), "utf-8"
    )
    return LlamaCpp(floats, folder).quantized("Q4_K_M", text, len(samples))


def drawn(count: int, seed: int) -> list[Sample]:
    return shipped.calibration_samples(Sampler(lambda: tokenizer, len(tokenizer), count, 512, seed))


CASES = {
    f"llama-quantize, {FEW} samples": lambda seed, folder: theirs(drawn(FEW, seed), folder),
    f"{FEW} samples": lambda seed, folder: ours(FEW, FEW, seed, folder),
    f"{FEW} samples and {MORE - FEW} variations": lambda seed, folder: ours(
        FEW, MORE, seed, folder
    ),
    f"{MORE} samples": lambda seed, folder: ours(MORE, MORE, seed, folder),
}


def kl_of(case: str, seed: int) -> float:
    """Kept for the next time."""
    folder = work / f"{case} {seed}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (kept := folder / "scores.json").exists():
        kept.write_text(
            json.dumps(
                scores(model, CASES[case](seed, folder), work, *sorted(texts.glob("*.json")))
            )
        )
    return float(json.loads(kept.read_text())["kl"])


model, floats, texts, work = map(Path, sys.argv[1:])
tokenizer = AutoTokenizer.from_pretrained(model)
table("Q4_K_M", "Mean KL", "Of each draw")
for case in CASES:
    draws = [kl_of(case, seed) for seed in SEEDS]
    row(case, f"{fmean(draws):.4f}", ", ".join(f"{kl:.4f}" for kl in draws))
