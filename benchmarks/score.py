"""Score a checkpoint against its source through transformers, in float32.

No code of quantkiln takes part.

usage: score.py SOURCE CHECKPOINT WORK_FOLDER TEXT...

A checkpoint is a folder or a GGUF file. A text is a .txt file, whose first windows are scored, or a
.json file of outside_texts.py.
"""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, SEQ_LEN = 32, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Sample = tuple[list[int], int]  # token ids, and the first position that is scored


def loaded(path: Path) -> torch.nn.Module:
    folder, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).to(DEVICE)
    with suppress(
        RuntimeError
    ):  # the first call decompresses, and FP4 comes out as bfloat16 whatever was asked
        model(torch.zeros(1, 2, dtype=torch.long, device=DEVICE))
    return torch.nn.Module.float(model)


def log_probabilities(model: torch.nn.Module, sample: Sample) -> torch.Tensor:
    ids, first = sample
    return (
        model(torch.tensor([ids], device=DEVICE), use_cache=False)
        .logits[0, first:]
        .log_softmax(-1)
        .cpu()
    )


def samples_of(text: Path, source: Path) -> list[Sample]:
    if text.suffix == ".json":
        return json.loads(text.read_text())
    ids = AutoTokenizer.from_pretrained(source)(
        text.read_text("utf-8"), add_special_tokens=False, verbose=False
    )
    return [
        (window, 0)
        for window in torch.tensor(ids.input_ids[: WINDOWS * SEQ_LEN]).view(WINDOWS, -1).tolist()
    ]


def reference(source: Path, samples: list[Sample], work: Path) -> list[torch.Tensor]:
    saved = work / f"reference-{hashlib.sha256(f'{source}{samples}'.encode()).hexdigest()[:16]}.pt"
    if not saved.exists():
        model = loaded(source)
        torch.save(
            [log_probabilities(model, sample) for sample in samples],
            partial := saved.with_suffix(".partial"),
        )
        partial.rename(saved)
    return torch.load(saved, weights_only=True, mmap=True)


def size_of(checkpoint: Path) -> int:
    size = checkpoint.stat().st_size if checkpoint.is_file() else 0
    for file in checkpoint.glob("*.safetensors"):
        # A peer that computes in float32 also saves its floats so. They count as the source's 16
        # bits.
        wide = sum(
            tensor.nbytes for tensor in load_file(file).values() if tensor.dtype == torch.float32
        )
        size += file.stat().st_size - wide // 2
    return size


@torch.no_grad()
def scores(source: Path, checkpoint: Path, work: Path, *texts: Path) -> dict[str, float]:
    """The KL on each text, by its stem. "kl" is their mean."""
    model, found = loaded(checkpoint), {}
    for text in texts:
        samples, total, tokens = samples_of(text, source), 0.0, 0
        for sample, p in zip(samples, reference(source, samples, work), strict=True):
            total += float((p - log_probabilities(model, sample)).mul_(p.exp()).sum(-1).sum())
            tokens += len(p)
        found[text.stem] = total / tokens
    return found | {"kl": sum(found.values()) / len(found), "bytes": size_of(checkpoint)}


if __name__ == "__main__":
    print(json.dumps(scores(*map(Path, sys.argv[1:]))))
