"""Engines run an older transformers than we may. What we write must mean the same there."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, run

OLDEST = ROOT / ".engines/transformers"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OLDEST.is_dir(), reason="`make test-all` installs it"),
]
READER = """
import json, sys, torch, transformers
from tiny_models import auto_class

found = {}
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("A kiln,  1,100 °C", return_tensors="pt").input_ids
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    logits = kind.from_pretrained(folder, dtype=torch.float32)(input_ids=ids).logits
    found[folder] = [*ids[0].tolist(), *logits[0, -1, :64].tolist()]
print(json.dumps([transformers.__version__, found]))
"""


def read(folders, *path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT / "benchmarks"]))}
    lines = subprocess.run(
        [sys.executable, "-c", READER, *folders], env=variables, stdout=subprocess.PIPE, check=True
    ).stdout
    return json.loads(lines.splitlines()[-1])


def test_configs_and_tokenizers_mean_the_same(tiny):
    sources = [
        "HuggingFaceTB/SmolLM2-135M",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        tiny("qwen2"),
        tiny("granite"),
    ]
    job = (
        "recipe=gptq",
        "quant.effort=round",
        "quant.group_size=64",
        "quant.head=true",
        "export=compressed_tensors",
    )
    folders = [
        str(run(*job, f"model.path={source}", output=str(number)))
        for number, source in enumerate(sources)
    ]
    (version, old), (_, new) = read(folders, OLDEST), read(folders)
    assert f'"transformers>={version},' in (ROOT / "pyproject.toml").read_text()
    assert all(old[folder] == pytest.approx(new[folder], abs=1e-3) for folder in folders)
