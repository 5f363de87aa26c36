"""The docs' stage that prunes experts, on Granite: by its scores, and beside random choices.

usage: pruning.py WORK_FOLDER
"""

import os
import re
import sys
from pathlib import Path

from common import GRANITE, HERE, downloaded, row, table

import quantkiln

SCORES = 'scores = (seen["sums"] / seen["tokens"].clamp(min=1))'
RANDOM = "scores = torch.rand(experts, generator=torch.Generator().manual_seed(1000 * ctx.seed + len(kept)))"
JOB = {"quant": "none", "export": "hf", "data.samples": 32, "evaluate.enabled": True}

model, work = downloaded(GRANITE), Path(sys.argv[1])
work.mkdir(parents=True, exist_ok=True)
os.chdir(work)
page = (HERE.parent / "docs/stages.md").read_text("utf-8")
files = dict(re.findall(r'title="(reap.+)"\n((?s:.*?))^```', page, re.MULTILINE))
assert SCORES in files["reap.py"]
files["chance.py"] = files["reap.py"].replace(SCORES, RANDOM)
files["chance.yaml"] = files["reaped.yaml"].replace("reap.PruneExperts", "chance.PruneExperts")
for name, text in files.items():
    Path(name).write_text(text, "utf-8")

table("24 of 32 experts", "KL", "On its worst kind")
for name, recipe, seed in [("by REAP", "reaped.yaml", 0), *(("at random", "chance.yaml", seed) for seed in range(3))]:
    options = JOB | {"model.path": model, "seed": seed, "output": "pruned", "overwrite": True}
    if recipe == "chance.yaml":
        options["data.samples"] = 1  # which it does not look at
    metrics = quantkiln.run(recipe, options, quiet=True).metrics
    row(name, f"{metrics['kl']:.3f}", f"{max(kind['kl'] for kind in metrics['kinds'].values()):.3f}")
