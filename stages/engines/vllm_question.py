"""Asks vLLM for log-probabilities.

This file runs in vLLM's own environment, so it imports nothing of quantkiln.

usage: vllm_question.py FOLDER, where FOLDER has question.json and gets answer.json
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

# No usage reports, no Hub, and no socket on any interface but the loopback one.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """The likeliest next tokens at each position with their log-probabilities, or an "error"."""
    try:
        import vllm
        from vllm.platforms import current_platform

        length = len(question["tokens"]) + 1  # with the one token that it must generate
        tp = question["tp"]
        options = {"gpu_memory_utilization": 0.1} if current_platform.is_cpu() else {}
        model = vllm.LLM(
            question["folder"],
            runner="generate",  # also for an embedding model that has a head
            tensor_parallel_size=tp,
            distributed_executor_backend="mp" if tp > 1 else "uni",
            kv_cache_dtype="fp8" if question["has_kv_scales"] else "auto",
            trust_remote_code=question["trust_remote_code"],
            skip_tokenizer_init=not question["has_tokenizer"],
            max_model_len=length,
            max_num_seqs=1,
            kv_cache_memory_bytes=question["kv_cache_bytes"],
            enforce_eager=True,
            skip_mm_profiling=True,
            **options,
        )
        sampling = vllm.SamplingParams(
            max_tokens=1, temperature=0, prompt_logprobs=question["top"], detokenize=False
        )
        prompt = {"prompt_token_ids": question["tokens"]}
        (result,) = model.generate([prompt], sampling, use_tqdm=False)
    except Exception as error:
        return {
            "error": f"{type(error).__name__}: {error}",
            "is_missing": getattr(error, "name", None) == "vllm",
        }
    rows = []
    for row in result.prompt_logprobs[1:]:  # nothing predicts the first token
        rows.append([(token, scored.logprob) for token, scored in row.items()])
    return {
        "version": vllm.__version__,
        "dtype": str(model.llm_engine.model_config.dtype).removeprefix("torch."),
        "rows": rows,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    question = json.loads((folder / "question.json").read_bytes())
    (folder / "answer.json").write_text(json.dumps(answer(question)), "utf-8")
    os._exit(0)  # vLLM can hang while it shuts down
