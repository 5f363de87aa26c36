"""Score a checkpoint against its source through transformers, in float32. No code of quantkiln takes part.

usage: score.py SOURCE CHECKPOINT TEXT WORK_FOLDER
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


def loaded(folder: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    with suppress(RuntimeError):  # the first call decompresses, and FP4 comes out as bfloat16 whatever was asked
        model(torch.zeros(1, 2, dtype=torch.long, device=DEVICE))
    return torch.nn.Module.float(model)


def log_probabilities(model: torch.nn.Module, window: torch.Tensor) -> torch.Tensor:
    return model(window[None].to(DEVICE), use_cache=False).logits[0].log_softmax(-1).cpu()


torch.set_grad_enabled(False)
source, checkpoint, text, work = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(source)(Path(text).read_text("utf-8"), add_special_tokens=False, verbose=False)
windows = torch.tensor(ids.input_ids[: WINDOWS * SEQ_LEN]).view(WINDOWS, SEQ_LEN)

saved = Path(work) / f"reference-{hashlib.sha256(f'{source}{windows.tolist()}'.encode()).hexdigest()[:16]}.pt"
if not saved.exists():
    model = loaded(source)
    torch.save([log_probabilities(model, window) for window in windows], partial := saved.with_suffix(".partial"))
    partial.rename(saved)

model, kl, loss = loaded(checkpoint), 0.0, 0.0
for window, p in zip(windows, torch.load(saved, weights_only=True, mmap=True), strict=True):
    q = log_probabilities(model, window)
    kl += float((p.exp() * (p - q)).sum(-1).mean()) / WINDOWS
    loss += float(torch.nn.functional.nll_loss(q[:-1], window[1:])) / WINDOWS
size = 0
for file in Path(checkpoint).glob("*.safetensors"):
    # A peer that computes in float32 also saves its floats so. They count as the source's 16 bits.
    wide = sum(tensor.nbytes for tensor in load_file(file).values() if tensor.dtype == torch.float32)
    size += file.stat().st_size - wide // 2
print(json.dumps({"kl": kl, "perplexity": torch.tensor(loss).exp().item(), "bytes": size}))
