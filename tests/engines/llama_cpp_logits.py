"""Runs in llama-cpp-python's environment.

For each line of a file, token ids and options, it prints the logits.
"""

import json
import sys

from llama_cpp import Llama

for line in sys.stdin:
    file, ids, options = json.loads(line)
    try:
        # Left at its own defaults, the package would put them in place of the file's and of
        # llama.cpp's.
        usual = {
            "yarn_attn_factor": -1.0,
            "yarn_beta_fast": -1.0,
            "yarn_beta_slow": -1.0,
            "n_ctx": 256,
        }
        model = Llama(
            file,
            logits_all=True,
            type_k=0,
            type_v=0,
            n_threads_batch=1,
            verbose=False,
            **usual | options,
        )
        model.eval(ids)
        answer = model.scores[: len(ids)].tolist()
        model.close()
    except Exception as error:
        answer = repr(error)
    print(json.dumps(answer), flush=True)
