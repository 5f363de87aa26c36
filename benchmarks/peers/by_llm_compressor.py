"""llm-compressor's GPTQ, with its defaults."""

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM
from workload import dtype, options, tokenizer, windows

model = AutoModelForCausalLM.from_pretrained(options.source, dtype=dtype)
weights = QuantizationArgs(
    num_bits=4, symmetric=True, strategy="group", group_size=options.group_size
)
groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
choice = (
    {"scheme": options.scheme, "targets": "Linear"} if options.scheme else {"config_groups": groups}
)
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)}),
    recipe=GPTQModifier(**choice, ignore=["lm_head"]),
    max_seq_length=options.seq_len,
    num_calibration_samples=options.samples,
)
model.bfloat16().save_pretrained(options.output, save_compressed=True)
tokenizer.save_pretrained(options.output)
