"""recipe=fit, and the bits and the embedding that it chooses among."""

import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    IDS,
    answers,
    command,
    copied,
    digests,
    divergence,
    edit_tensors,
    manifest,
    opened,
    pretrained,
    provenance,
    refusal,
    relative,
    run,
    succeeds,
)

from stages.budgets.search import Search
from stages.numerics.knapsack import cheapest

SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128}
PACKED = "recipe=gptq", "export=compressed_tensors"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("model.*"))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(0, 14))
def test_the_choice_is_the_best_of_all_where_steps_are_equal(weights, spare):
    items = [[(bits, weight / 4**bits) for bits in range(2, 6)] for weight in weights]
    room = 2 * len(items) + spare
    chosen = [options[index] for options, index in zip(items, cheapest(items, room), strict=True)]
    least = min(
        sum(cost for _, cost in each)
        for each in product(*items)
        if sum(size for size, _ in each) <= room
    )
    assert sum(size for size, _ in chosen) <= room
    assert sum(cost for _, cost in chosen) == pytest.approx(least)


def test_a_budget_spends_its_bytes_where_they_matter_and_saves_its_choice(tiny, data):
    model = copied(tiny(**SMALL))
    edit_tensors(
        model / "model.safetensors",
        lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(0.01),
    )
    uniform = run(*PACKED, f"model.path={model}", "quant.effort=fast", *data, output="uniform")
    job = "recipe=fit", f"model.path={model}", "quant.effort=fast", "engine=transformers", *data
    fitted = run(*job, f"budget.gb={size_of(uniform) / 1e9}")
    assert 0.98 * size_of(uniform) < size_of(fitted) <= size_of(uniform)
    assert opened(fitted)["model.layers.1.mlp.gate_proj.weight"].encoding.grid.bits == 2
    own, plain = (
        divergence(pretrained(each)(IDS).logits, pretrained(model)(IDS).logits)
        for each in (fitted, uniform)
    )
    assert own < 0.7 * plain
    again = run(f"recipe={fitted}/recipe.yaml", "cache.enabled=false", output="again")
    assert digests(again).items() <= digests(fitted).items()
    assert "budget" not in manifest(again)["config"]
    assert manifest(run(*job, "budget.bits=7", output="second"))["reused"].keys() == {
        "costs",
        "references",
        "solutions",
    }


@pytest.mark.further
def test_a_gguf_budget_gives_a_layers_experts_one_type(tiny, data):
    model = tiny("granitemoe", num_hidden_layers=1)
    fitted = run("recipe=fit", "export=gguf", f"model.path={model}", "budget.bits=4", *data)
    assert 3.8 < json.loads(succeeds("inspect", fitted, "--json"))["bits_per_weight"] <= 4
    assert len({entry.encoding for name, entry in opened(fitted).items() if "experts" in name}) == 1
    assert (
        digests(run(f"recipe={fitted}/recipe.yaml", output="again"))["model.gguf"]
        == digests(fitted)["model.gguf"]
    )
    succeeds("verify", fitted, "--against", model)


def test_a_budget_that_nothing_meets_names_the_smallest_that_each_engine_allows(tiny):
    def least(*words):
        job = "plan", "recipe=fit", f"model.path={tiny(**SMALL)}", *words
        found = re.search(r"budget.bits=([\d.]*\d)", command(*job, "budget.bits=1").err)[1]
        succeeds(*job, f"budget.bits={found}")
        assert command(*job, f"budget.bits={float(found) - 0.02}").code == 1
        return float(found)

    # SGLang has no 2 bits, and only vLLM loads a packed embedding.
    assert least() == least("engine=sglang") > least("engine=transformers") > least("engine=vllm")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("recipe=fit", "budget.gb or as budget.bits"),
        ("recipe=fit budget.gb=1 budget.bits=4", "only as one of them"),
        ("recipe=fit budget.gb=1 export=gptq", "export=gguf or export=mlx"),
        ("recipe=gptq quant=fit", "Use recipe=fit"),
        ("recipe=gptq quant.bits=5", "export=compressed_tensors would hold it"),
        ("recipe=gptq quant.embedding=8", "cannot hold a quantized embedding"),
        (
            "recipe=gptq quant.embedding=8 export=trtllm export.gpu_arch=sm80",
            "keeps the embedding float",
        ),
        ("recipe=gptq quant.embedding=8 export=compressed_tensors engine=vllm", "tied to the head"),
        ("recipe=gptq quant.embedding=8 export=compressed_tensors engine=sglang", "which it drops"),
        (
            "recipe=gptq quant.embedding=8 export=compressed_tensors engine=transformers",
            "refuses a packed embedding",
        ),
    ],
)
def test_refusals(tiny, data, words, message):
    assert message in refusal(*words.split(), f"model.path={tiny('qwen2')}", *data)


@pytest.mark.parametrize("bits", [5, 6, 7])
def test_transformers_reads_the_odd_widths(tiny, bits):
    output = run(*PACKED, "quant.effort=round", f"quant.bits={bits}", f"model.path={tiny(**SMALL)}")
    floats = run(
        "recipe=convert",
        "export=hf",
        f"model.path={output}",
        "model.dequantize=true",
        "dtype=float32",
        output="floats",
    )
    assert relative(pretrained(output)(IDS).logits, pretrained(floats)(IDS).logits) < 0.02
    assert (
        relative(pretrained(floats)(IDS).logits, pretrained(tiny(**SMALL))(IDS).logits)
        < 6 / 2**bits
    )


@pytest.mark.parametrize(
    ("family", "words"), [("llama", ()), ("qwen2", ()), ("qwen2", ("quant.head=true",))]
)
@pytest.mark.further
def test_a_packed_embedding_reads_back(tiny, data, family, words):
    model = tiny(family, **SMALL)
    output = run(
        *PACKED, "quant.embedding=6", "quant.effort=fast", f"model.path={model}", *words, *data
    )
    store = opened(output)
    assert store["model.embed_tokens.weight"].encoding.grid.bits == 6
    assert (store["lm_head.weight"] is store["model.embed_tokens.weight"]) == (
        family == "qwen2" and not words
    )
    succeeds("verify", output, "--against", model)


@pytest.mark.further
def test_kv_scales_have_no_part_in_the_measurement(tiny, data):
    job = (
        "recipe=fit",
        f"model.path={tiny(**SMALL)}",
        "quant.effort=plain",
        "engine=vllm",
        "budget.bits=5",
        *data,
    )
    with_kv, without = run(*job, "kv=fp8", "cache.enabled=false", output="kv"), run(*job)
    name = "model.layers.0.self_attn.k_proj.weight"
    assert opened(with_kv)[name].encoding.grid.bits == opened(without)[name].encoding.grid.bits > 2


@pytest.mark.slow
def test_a_budget_unties_a_small_head_to_rotate_a_stream_with_outliers(tiny, data):
    model = copied(tiny("qwen2", num_hidden_layers=1, hidden_size=128, intermediate_size=2048))

    def with_outliers(tensors):
        for name in (name for name in tensors if re.search("(q|k|v|gate|up)_proj.weight", name)):
            tensors[name][:, ::32] *= 30
        for name in (name for name in tensors if "layernorm" in name):
            tensors[name][::32] /= 30

    edit_tensors(model / "model.safetensors", with_outliers)
    output = run("recipe=fit", "export=gguf", f"model.path={model}", "budget.bits=6", *data)
    assert provenance(output)["untied"]
    assert "rotate: stream" in (output / "recipe.yaml").read_text()
    succeeds("verify", output, "--against", model)


@pytest.mark.parametrize("bits", [5.5, 7.5])
@pytest.mark.further
def test_a_budget_on_experts_loads_in_transformers_with_the_reported_kl(shrunk, data, scored, bits):
    model = shrunk("qwen3_moe")
    job = (
        "recipe=fit",
        f"model.path={model}",
        "quant.effort=fast",
        "engine=transformers",
        f"budget.bits={bits}",
    )
    output = run(*job, *data, *scored)
    theirs = divergence(pretrained(output)(IDS).logits, pretrained(model)(IDS).logits)
    assert theirs == pytest.approx(manifest(output)["metrics"]["kl"], rel=0.05)
    assert len(provenance(output)["budgeted"]) > 1 and answers(output) == {"transformers": "loads"}


@pytest.mark.parametrize(("family", "packs"), [("qwen3_moe", True), ("mixtral", False)])
def test_a_budget_offers_only_what_the_engine_is_known_to_load(shrunk, family, packs, monkeypatch):
    searches, smallest = [], Search.smallest.func
    monkeypatch.setattr(
        Search, "smallest", property(lambda self: searches.append(self) or smallest(self))
    )
    succeeds("plan", "recipe=fit", f"model.path={shrunk(family)}", "engine=vllm", "budget.bits=9")
    offered = {
        unit.weights[0].kind: [*filter(None, each)] for unit, each in searches[0].options.items()
    }
    assert all(each.group for each in offered["expert"]) and not all(
        each.group for each in offered["linear"]
    )
    assert {each.grid.bits for each in offered.get("embedding", ())} == (
        {2, 4, 8} if packs else set()
    )


def test_a_rotated_output_takes_a_budget(tiny, data):
    rotated = run(
        "recipe=rotate", f"model.path={tiny('qwen2', tie_word_embeddings=True)}", output="rotated"
    )
    output = run(
        "recipe=fit", "budget.bits=9", "evaluate.enabled=false", f"model.path={rotated}", *data
    )
    assert manifest(output)["checkpoints"]["."]["provenance"]["rotation"]


def test_a_context_takes_its_cache_from_the_budget(tiny):
    job = "plan", "recipe=fit", f"model.path={tiny(**SMALL)}", "budget.gb=0.0004"
    cache = 2 * 256 * 2 * 32 * 2  # layers, tokens, K and V, their width, and bytes
    assert "with 200 tokens" in succeeds(*job, "budget.context=200")
    assert json.loads(succeeds(*job, "budget.context=200", "--json"))["bytes"] <= 400_000 - cache
    assert (
        f"budget.context {cache:,}" in command(*job, "budget.context=200", "budget.gb=0.0001").err
    )
    assert (
        f"budget.context {cache // 2:,}"
        in command(*job, "budget.context=9", "budget.gb=0.0001", "kv=fp8").err
    )
    assert "budget.context=256 or less" in command(*job, "budget.context=257").err
