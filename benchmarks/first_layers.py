"""Saves a model with only its first layers, so that a large model's shapes can be timed on a small
machine.

usage: first_layers.py MODEL COUNT FOLDER
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

source, count, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=count).save_pretrained(folder)
AutoTokenizer.from_pretrained(source).save_pretrained(folder)
