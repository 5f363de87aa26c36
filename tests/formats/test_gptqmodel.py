"""GPTQModel reads our gptq folders.

It pins other library versions, so it gets an environment of its own.
"""

import os
import subprocess

import pytest
import torch
from support import IDS, environment, opened, pretrained, relative, run

pytestmark = pytest.mark.slow
READER = """
import sys, torch
from gptqmodel import BACKEND, GPTQModel

ids, logits = torch.load("ids.pt"), []
for folder in sys.argv[1:]:
    with torch.no_grad():
        model = GPTQModel.load(folder, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
        logits.append(model(ids).logits)
torch.save(logits, "logits.pt")
"""
CASES = [
    "quant.bits=4",
    "quant.bits=2 quant.group_size=32",
    "quant.bits=3 quant.group_size=64",
    "quant.bits=8 quant.group_size=null",
    "quant.desc_act=true quant.group_size=32",
    "quant.symmetric=false export.zero_points=v2",
    "quant.rules=[{match:*down_proj,bits:8}] quant.exclude=[*.0.self_attn.*]",
]


def test_its_logits_are_those_of_our_reference_weights(tiny, data, tmp_path):
    python = (
        os.environ.get("GPTQMODEL_PYTHON")
        or environment(tmp_path / "reader", "torch", "gptqmodel") / "python"
    )
    job = "recipe=gptq", f"model.path={tiny()}", *data
    folders = [run(*job, *case.split(), output=f"out{number}") for number, case in enumerate(CASES)]
    torch.save(IDS, "ids.pt")
    settings = os.environ | {"GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([python, "-c", READER, *folders], check=True, env=settings)
    for case, folder, logits in zip(CASES, folders, torch.load("logits.pt"), strict=True):
        model = pretrained(tiny())
        model.load_state_dict({name: entry.read() for name, entry in opened(folder).items()})
        assert relative(logits.float(), model(IDS).logits) < 0.005, case
