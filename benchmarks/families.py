"""Tries every causal model type of the installed transformers, built tiny with random weights.

A type is right if FP8 and 4-bit GPTQ both run, pass `verify --against`, and report a KL divergence
within 5% of the one that transformers computes from the written files. docs/families.md has the
count.

usage: families.py [MODEL_TYPE ...]
"""

import io
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch
import transformers
from reference import divergence, loaded
from tiny_models import VOCAB, build_tiny
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantkiln.cli import dispatch

RECIPES = ("recipe=fp8", "recipe=gptq quant.group_size=32 export=compressed_tensors")
CALIBRATION, TEST = torch.randint(
    1, VOCAB - 1, (24, 48), generator=torch.Generator().manual_seed(0)
).split(16)
TOLERANCE = 0.05
MOST_BYTES = 6 << 30  # some configs have sizes that shrinking does not find


def command(words: str) -> tuple[int, str]:
    with redirect_stdout(text := io.StringIO()), redirect_stderr(text):
        code = dispatch(words.split())
    return code, text.getvalue()


def verdict(model_type: str) -> tuple[str, str]:
    try:
        source = build_tiny(Path("model"), model_type)
        if not loaded(source)(input_ids=TEST, use_cache=False).logits.softmax(-1).isfinite().all():
            raise ValueError("its logits are not finite")
    except Exception as error:
        return "not built", " ".join(str(error).split())[:100]
    for name, ids in (("data", CALIBRATION), ("evaluate", TEST)):
        Path(f"{name}.jsonl").write_text(
            "".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist())
        )
    texts = " ".join(f"{key}.path={key}.jsonl {key}.seq_len=48" for key in ("data", "evaluate"))
    for number, recipe in enumerate(RECIPES):
        code, text = command(
            f"run {recipe} model.path=model {texts} cache.enabled=false output={number}"
        )
        if code:
            return "traceback" if "HYDRA_FULL_ERROR" in text else "refused", text.rpartition(
                "Error: "
            )[2].strip()
        ours = json.loads(Path(f"{number}/quantkiln.json").read_text())["metrics"]["kl"]
        theirs = divergence(Path(str(number)), source, TEST)
        if not abs(ours - theirs) <= TOLERANCE * theirs:
            return (
                "wrong",
                f"{recipe} reports a KL of {ours:.4g}, and transformers finds {theirs:.4g}",
            )
        code, text = command(f"verify {number} --against model")
        if code:
            return "wrong", f"{recipe} fails verify: {text[:300]}"
    return "right", ""


def tried(model_type: str) -> tuple[str, str, str]:
    torch.set_num_threads(1)
    import resource  # which Windows lacks, where the tests import this module too

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            return model_type, *verdict(model_type)
        except Exception as error:
            return model_type, "traceback", repr(error)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter[str]()
    with multiprocessing.get_context("fork").Pool() as pool:
        for model_type, outcome, cause in pool.imap(
            tried, sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        ):
            counts[outcome] += 1
            print(f"{model_type}: {outcome}. {cause}".strip(), flush=True)
    print(
        f"transformers {transformers.__version__}:",
        ", ".join(f"{n} {name}" for name, n in counts.most_common()),
    )
    sys.exit(bool(counts["wrong"] or counts["traceback"]))
