"""How many samples `auto` takes, and what a run says where they are few."""

import json
from pathlib import Path

import pytest
from support import succeeds

QWEN3_32B = {
    "model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    "dtype": "bfloat16",
}  # fmt: skip
LLAMA_70B = QWEN3_32B | {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
}
MANY_EXPERTS = QWEN3_32B | {
    "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128, "num_experts_per_tok": 8,
}  # fmt: skip


def plan_of(config, *words):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    return succeeds("plan", "recipe=gptq", "export=compressed_tensors", "model.path=model", *words)


@pytest.mark.parametrize(
    ("config", "samples"), [(QWEN3_32B, 504), (MANY_EXPERTS, 640)], ids=["wide", "experts"]
)
def test_auto_gives_the_neediest_layer_ten_tokens_for_each_input(config, samples):
    provenance = json.loads(plan_of(config, "--json"))["checkpoints"]["."]["provenance"]
    assert provenance["samples"] == samples and provenance["tokens_per_input"] == pytest.approx(
        10, abs=0.1
    )


def test_a_plan_says_where_the_bound_on_time_stops_auto_and_what_more_would_cost():
    text = plan_of(LLAMA_70B)
    assert (
        "280 samples give the neediest layer at most 5 tokens for each input. data.samples=auto "
        "stops there" in text
    )
    assert "data.samples=560 would give it 10, and take up to 2.0 times as long" in text
    assert "Short of tokens" not in plan_of(LLAMA_70B, "data.samples=560")


def test_a_run_that_is_short_of_tokens_says_so(tiny, data):
    text = succeeds(
        "run",
        "recipe=gptq",
        "evaluate.enabled=false",
        f"model.path={tiny(num_hidden_layers=1)}",
        *data,
    )
    assert "Short of tokens: 8 samples give" in text and "stops there" not in text
