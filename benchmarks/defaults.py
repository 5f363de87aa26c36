"""Tries other values for the solver's defaults and for the shares of the shipped text, each on
three draws.

usage: defaults.py MODEL TEXTS WORK_FOLDER [TRIAL...]

Most of these values are no keys of a recipe, so each trial patches them in this process.
"""

import json
import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from common import row, table
from score import scores

import quantkiln
from stages.data.shipped import SHARES
from stages.numerics import hessian
from stages.schemes import scheme

SEEDS, SAMPLES = (0, 1, 2), 16
BEST = {"quant.effort": "best"}


def shares(*values: float) -> AbstractContextManager[object]:
    return patch.dict(SHARES, zip(SHARES, values, strict=True))


TRIALS = {
    "the defaults": ({}, nullcontext()),
    "no caution": ({"quant.without": ["caution"]}, nullcontext()),
    "no guard": ({"quant.without": ["guard"]}, nullcontext()),
    "half the sweep's guard": ({}, patch.object(scheme, "GUARD", hessian.GUARD / 2)),
    "half the drift's guard": ({}, patch.object(hessian, "DRIFT_GUARD", hessian.DRIFT_GUARD / 2)),
    "no emphasis": ({"quant.without": ["emphasis"]}, nullcontext()),
    "shares 20/20/20/20/20": ({}, shares(20, 20, 20, 20, 20)),
    "shares 50/15/15/5/15": ({}, shares(50, 15, 15, 5, 15)),
    "best": (BEST, nullcontext()),
    "best, tokens by their gradient's length": (
        BEST,
        patch("stages.passes.layer_solutions.TOKEN_POWER", 0.5),
    ),
}


def scored(name: str, seed: int) -> dict[str, float]:
    """Kept for the next time. The cache does not see a patch, so its solutions are removed."""
    output = work / f"{name.replace('/', '-')} {seed}"
    if not (kept := output.with_name(f"{output.name}.json")).exists():
        job = {
            "model.path": model,
            "export": "compressed_tensors",
            "data.samples": SAMPLES,
            "seed": seed,
        }
        keys, patched = TRIALS[name]
        shutil.rmtree(work / "cache/results/solutions", ignore_errors=True)
        with patched:
            rest = {
                "output": output,
                "overwrite": True,
                "cache.dir": work / "cache",
                "evaluate.enabled": False,
            }
            quantkiln.run("gptq", job | keys | rest, quiet=True)
        kept.write_text(json.dumps(scores(model, output, work, *files)))
    return json.loads(kept.read_text())


model, texts, work = map(Path, sys.argv[1:4])
files = sorted(texts.glob("*.json"))
work.mkdir(exist_ok=True)
table("Trial", *(file.stem.title() for file in files), "Mean", "Mean of each draw")
for name in sys.argv[4:] or TRIALS:
    draws = [scored(name, seed) for seed in SEEDS]
    means = (
        f"{fmean(draw[key] for draw in draws):.4f}"
        for key in (*(file.stem for file in files), "kl")
    )
    row(name, *means, ", ".join(f"{draw['kl']:.4f}" for draw in draws))
