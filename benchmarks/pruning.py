"""The docs' stage that prunes experts, on Granite: by its scores, and beside random choices.

usage: pruning.py WORK_FOLDER
"""

import os
import re
import sys
from pathlib import Path

from common import GRANITE, HERE, downloaded, row, table

import quantkiln

SCORES = 'scores = seen["sums"] if self.by_sum else seen["sums"] / seen["tokens"].clamp(min=1)'
RANDOM = (
    "scores = torch.rand(experts, generator=torch.Generator().manual_seed(1000 * ctx.seed "
    "+ len(kept)))"
)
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

CASES = {
    "by the sum": ("reaped.yaml", {"stages.reap.by_sum": True}),
    "by the mean": ("reaped.yaml", {}),
    **{
        f"at random, seed {seed}": ("chance.yaml", {"seed": seed, "data.samples": 1})
        for seed in (0, 1)
    },
}
table("24 of 32 experts", "KL", "On its worst kind")
for name, (recipe, own) in CASES.items():
    options = JOB | {"model.path": model, "output": "pruned", "overwrite": True} | own
    metrics = quantkiln.run(recipe, options, quiet=True).metrics
    row(
        name, f"{metrics['kl']:.3f}", f"{max(kind['kl'] for kind in metrics['kinds'].values()):.3f}"
    )
