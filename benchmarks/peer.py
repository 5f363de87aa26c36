"""The standard workload by llm-compressor's GPTQ. Run it with the interpreter of the peer's own environment.

usage: peer.py MODEL OUTPUT CALIBRATION_TEXT
"""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLES, SEQ_LEN = 64, 512

source, output, text = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
tokenizer = AutoTokenizer.from_pretrained(source)
ids = tokenizer(Path(text).read_text(encoding="utf-8"), add_special_tokens=False).input_ids
windows = torch.tensor(ids[: SAMPLES * SEQ_LEN]).view(SAMPLES, SEQ_LEN)
weights = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=64)
groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)}),
    recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
    max_seq_length=SEQ_LEN,
    num_calibration_samples=SAMPLES,
)
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)
