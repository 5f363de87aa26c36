"""Runs in mlx-lm's environment.

For each line of a folder, token ids and options, it prints the logits.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import mlx.core as mx

for line in sys.stdin:
    folder, ids, options = json.loads(line)
    try:
        tokens = mx.array([ids])
        if options.get("loader") == "mlx_vlm":  # as it generates
            model = import_module("mlx_vlm.utils").load_model(Path(folder))
            inputs = mx.load(options["pictures"]) if "pictures" in options else {}
            embedded = model.get_input_embeddings(tokens, **inputs)
            further = {
                name: value for name, value in embedded.to_dict().items() if value is not None
            }
            logits = model.language_model(tokens, **inputs | further).logits
        else:
            logits = import_module("mlx_lm.utils").load_model(Path(folder))[0](tokens)
        answer = logits[0].astype(mx.float32).tolist()
    except Exception as error:
        answer = repr(error)
    print(json.dumps(answer), flush=True)
