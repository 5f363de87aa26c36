"""AutoRound, with its defaults but for the number of steps."""

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM
from workload import dtype, options, tokenizer, windows

AutoRound(
    AutoModelForCausalLM.from_pretrained(options.source, dtype=dtype),
    tokenizer,
    scheme="W4A16",
    group_size=options.group_size,
    dataset=list(windows.split(1)),
    nsamples=options.samples,
    seqlen=options.seq_len,
    iters=options.steps,
    amp=dtype == torch.bfloat16,
    enable_torch_compile=False,
).quantize_and_save(options.output, format="llm_compressor")
