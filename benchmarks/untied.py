"""Copies a model whose head is its embedding as one that stores both.

usage: untied.py SOURCE FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

source, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source)
model.config.tie_word_embeddings = False
model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
model.save_pretrained(folder)
AutoTokenizer.from_pretrained(source).save_pretrained(folder)
