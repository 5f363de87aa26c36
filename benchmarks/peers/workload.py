"""The arguments that every peer's script takes.

Run each with the interpreter of that peer's own environment.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description="Quantizes to 4 bits, symmetric, in groups.")
for name in ("source", "output", "text"):
    parser.add_argument(name)
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--seq-len", type=int, default=512)
parser.add_argument("--group-size", type=int, default=64)
parser.add_argument("--steps", type=int, default=200, help="of AutoRound")
parser.add_argument("--scheme", help="a preset of llm-compressor, instead of integers")
options = parser.parse_args()

# The peer computes in the dtype that this machine multiplies fastest.
has_bfloat16 = torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16")
dtype = torch.bfloat16 if has_bfloat16 else torch.float32

tokenizer = AutoTokenizer.from_pretrained(options.source)
text = Path(options.text).read_text(encoding="utf-8")
ids = (
    json.loads(text)
    if options.text.endswith(".json")
    else tokenizer(text, add_special_tokens=False).input_ids
)
windows = (
    torch.tensor(ids)
    .flatten()[: options.samples * options.seq_len]
    .view(options.samples, options.seq_len)
)
