"""Write a model with random weights, a piece at a time.

usage: random_model.py FOLDER CONFIG_JSON
"""

import json
import math
import sys
from contextlib import closing
from pathlib import Path

import torch

from pipeline.entry import full
from pipeline.tensorfile import TensorWriter, safetensors_container
from stages.families.demo import write_byte_tokenizer
from stages.formats.format import Source
from stages.formats.hf.folder import HuggingFace

PIECE = 1 << 24

folder, config = Path(sys.argv[1]), json.loads(sys.argv[2])
table = HuggingFace.model(Source(folder, config)).table
shapes = {
    place.tensor: place.shape
    for place in table.stored
    if not (table.tied and place.first is table.head)
}
torch.manual_seed(0)
noise = (0.02 * torch.randn(2 * PIECE)).bfloat16()
entries = {name: full(shape, 0, torch.bfloat16) for name, shape in shapes.items()}
with closing(TensorWriter(folder / "model.safetensors", safetensors_container(entries))) as writer:
    for name, shape in shapes.items():
        for first in range(0, count := math.prod(shape), PIECE):
            piece = noise.narrow(0, int(torch.randint(PIECE, ())), min(PIECE, count - first))
            writer.append(name, piece + 1 if len(shape) == 1 else piece)
    writer.finish()
write_byte_tokenizer(folder)
(folder / "config.json").write_text(json.dumps(config))
