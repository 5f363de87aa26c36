"""GPTQModel, with its defaults."""

from contextlib import chdir
from tempfile import TemporaryDirectory

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from workload import dtype, options, windows

config = QuantizeConfig(bits=4, group_size=options.group_size, sym=True, offload_to_disk=False)
model = GPTQModel.load(options.source, config, dtype=dtype)
with TemporaryDirectory() as folder, chdir(folder):  # it leaves logs in the working folder
    model.quantize(
        [
            {"input_ids": window, "attention_mask": torch.ones_like(window)}
            for window in windows.split(1)
        ]
    )
model.save(options.output)
