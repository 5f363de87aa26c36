"""Runs in mlx-lm's environment. For each line of a folder and token ids, it prints mlx-lm's logits or its error."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model

for line in sys.stdin:
    folder, ids = json.loads(line)
    try:
        answer = load_model(Path(folder))[0](mx.array(ids)).astype(mx.float32).tolist()
    except Exception as error:
        answer = repr(error)
    print(json.dumps(answer), flush=True)
