"""What a pass holds."""

import json
from pathlib import Path

import pytest
import torch
from seeing_models import seeing_model, write_chats
from support import edit_json, manifest, opened, process, succeeds
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from stages.runtime.attention import AttentionIn
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.runner import Runner

CPU = torch.device("cpu")


def test_samples_of_many_lengths_share_one_mask(tiny):
    runner = Runner(
        opened(tiny("mistral", sliding_window=16, num_hidden_layers=1)),
        MemoryBudget(1e9, None, CPU),
    )
    batches = {length: torch.zeros(1 + length % 2, length).long() for length in range(200, 220)}
    inputs = runner.embed(batches)
    masks = {length: inputs.call(0, length)[1]["attention_mask"] for length in batches}
    assert len({mask.untyped_storage().data_ptr() for mask in masks.values()}) == 1
    assert all(
        mask[-1, 0].equal(torch.ones(n, n).tril().triu(-15).bool()) for n, mask in masks.items()
    )


def test_grouped_queries_in_float32_reach_the_kernel_as_plain_ones():
    class Kernel(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is scaled_dot_product_attention:
                seen.append((args[1].shape[1], kwargs))
            return function(*args, **kwargs or {})

    seen, (q, k, v) = [], torch.randn(1, 8, 5, 4).split([4, 2, 2], 1)
    with Kernel(), AttentionIn(torch.float32):
        output = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert seen == [(4, {})] and output.allclose(
        scaled_dot_product_attention(q, k, v, enable_gqa=True), atol=1e-6
    )


@pytest.mark.slow
def test_a_tensor_above_2_gib_comes_back_whole(tmp_path):
    batch = torch.zeros(2**31 + 8, dtype=torch.uint8)
    batch[-8:] = 7
    assert MemoryBudget(0, tmp_path, CPU).keep(batch)()[-9:].tolist() == [0] + [7] * 8


def test_plan_gives_the_memory_of_a_wide_layer_as_the_benchmark_measured_it(ids_file):
    Path("wide").mkdir()
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": 259,
        "dtype": "bfloat16",
        **sizes,
    }
    Path("wide/config.json").write_text(json.dumps(config))
    job = "recipe=gptq", "quant.effort=fast", "model.path=wide", f"data.path={ids_file}"
    planned = json.loads(succeeds("plan", *job, "data.samples=16", "data.seq_len=512", "--json"))[
        "peak_memory"
    ]
    assert planned == pytest.approx(4.4e9, rel=0.25)


@pytest.mark.slow
def test_memory_does_not_follow_the_pictures_and_plan_counts_them():
    """The pixels of 128 of these would take over 150 MB."""
    seeing_model("idefics3")
    edit_json("model/preprocessor_config.json", size={"longest_edge": 384})
    peaks = {}
    for count in (8, 128):
        job = (
            "recipe=gptq",
            "quant.group_size=32",
            "model.path=model",
            f"data.path={write_chats(count=count)}",
        )
        job += f"data.pictures={count}", "evaluate.enabled=false", "memory.hidden_gb=0.001"
        assert f"up to {count} chats" in succeeds("plan", *job)
        assert (
            running := process("run", *job, f"output=out{count}")
        ).communicate() and not running.returncode
        peaks[count] = manifest(f"out{count}")["peak_memory"]
    assert peaks[128] < peaks[8] + 100e6
