"""Asks mlx-lm for log-probabilities.

This file runs in mlx-lm's own environment, so it imports nothing of quantkiln.

usage: mlx_question.py FOLDER, where FOLDER has question.json and gets answer.json
"""

import json
import sys
from pathlib import Path
from typing import Any

# `asking.py` sets these variables for the process in which it runs this file.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """The likeliest next tokens at each position with their log-probabilities, or an "error"."""
    try:
        import mlx.core as mx
        import mlx_lm

        model, _ = mlx_lm.utils.load_model(Path(question["folder"]))
        logits = model(mx.array([question["tokens"]]))[0]  # [positions, vocabulary]
        wide = logits.astype(mx.float32)
        log_probabilities = wide - mx.logsumexp(wide, -1, keepdims=True)
        tokens = mx.argsort(-log_probabilities, -1)[:, : question["top"]]
        values = mx.take_along_axis(log_probabilities, tokens, -1)
        rows = zip(tokens.tolist(), values.tolist(), strict=True)
    except Exception as error:
        is_missing = getattr(error, "name", None) in ("mlx", "mlx_lm")
        return {"error": f"{type(error).__name__}: {error}", "is_missing": is_missing}
    return {
        "version": mlx_lm.__version__,
        "dtype": str(logits.dtype).rpartition(".")[2],
        "rows": [list(zip(*row, strict=True)) for row in rows],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    question = json.loads((folder / "question.json").read_bytes())
    (folder / "answer.json").write_text(json.dumps(answer(question)), "utf-8")
