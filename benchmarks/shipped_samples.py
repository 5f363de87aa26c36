"""The samples that quantkiln draws from its own text, for peers and judges: each as token ids, and
as text.

usage: shipped_samples.py MODEL COUNT FOLDER

Those to calibrate on are named mixed, and those to score on by their kind.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from stages.data import shipped
from stages.data.sampling import Sampler

model, count, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(model)
sampler = Sampler(lambda: tokenizer, len(tokenizer), count, 512, seed=0)
scoring = replace(sampler, count=shipped.usual_scored_samples(512), is_for_scoring=True)
texts = {kind: shipped.held_out_samples(scoring, kind) for kind in shipped.SHARES}
folder.mkdir()
for name, samples in (texts | {shipped.MIXED: shipped.calibration_samples(sampler)}).items():
    (folder / f"{name}.json").write_text(json.dumps([sample.ids for sample in samples]))
    (folder / f"{name}.txt").write_text(
        "".join(tokenizer.decode(sample.ids) for sample in samples), "utf-8"
    )
