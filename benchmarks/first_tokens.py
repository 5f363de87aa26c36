"""Counts the first tokens for which Granite 3.1 1B does not make its huge activation.

usage: first_tokens.py SOURCE CHECKPOINT WIKITEXT_TEST
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkiln

LAYERS = 6  # the last of which makes it
HUGE = 500  # the stream is about 3,000 long with it, and 3 without
TOKENS = 1501

source, checkpoint, text = map(Path, sys.argv[1:])
ids = AutoTokenizer.from_pretrained(source)(
    text.read_text("utf-8"), add_special_tokens=False, verbose=False
).input_ids
firsts = torch.tensor(list(dict.fromkeys(ids))[:TOKENS])[:, None]
keys = {"model.path": checkpoint, "model.dequantize": True, "export": "hf", "overwrite": True}
floats = quantkiln.run("convert", keys | {"output": f"{checkpoint}-floats"}, quiet=True).output
for name, folder in {"float": source, "quantized": floats}.items():
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, num_hidden_layers=LAYERS
    ).model
    model.norm = torch.nn.Identity()
    with torch.no_grad():
        lengths = model(firsts, use_cache=False).last_hidden_state[:, 0].norm(dim=-1)
    print(f"{name}: {int((lengths < HUGE).sum())} of {TOKENS} first tokens lack it")
