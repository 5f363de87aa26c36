import inspect
import struct
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    FAMILIES,
    IDS,
    VOCAB,
    copied,
    digests,
    edit_tensors,
    pretrained,
    read_json,
    refusal,
    run,
)

from pipeline import UserError
from stages import Observer

KINDS = ("inputs", "outputs", "key", "value")


def cached(folder, ids=IDS):
    """K and V [tokens, heads, head size] of each layer, as transformers' cache holds them."""
    cache = transformers.DynamicCache()
    model = pretrained(folder)
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    model(ids, use_cache=True, **{keyword: cache})
    assert cache.layers
    return [
        [each.transpose(1, 2).flatten(0, 1) for each in (layer.keys, layer.values)]
        for layer in cache.layers
    ]


def hooked(folder, ids=IDS):
    model, seen = pretrained(folder), {"inputs": defaultdict(list), "outputs": defaultdict(list)}

    def hook(name, linear):
        def record(_, inputs, output):
            seen["outputs"][name].append(output.flatten(0, -2))
            if linear:
                seen["inputs"][name].append(inputs[0].flatten(0, -2))

        return record

    for name, module in model.base_model.named_modules(prefix=model.base_model_prefix):
        kind = type(module).__name__
        if kind in ("Linear", "Conv1D") or kind.endswith(("RMSNorm", "LayerNorm")):
            module.register_forward_hook(hook(name, "Norm" not in kind))
    model.base_model(ids)
    return {
        kind: {name: torch.cat(each) for name, each in modules.items()}
        for kind, modules in seen.items()
    }


def assert_statistics(tables, folder, ids=IDS):
    layers = cached(folder, ids)
    expected = hooked(folder, ids)
    for index, kind in enumerate(("key", "value")):
        expected[kind] = dict(
            zip(tables[kind]["max"], (layer[index] for layer in layers), strict=True)
        )
    for kind, modules in expected.items():
        assert (
            list(tables[kind])
            == ["max", "min", "absmax", "mean", "absmean"][: 5 if "put" in kind else 3]
        )
        assert modules.keys() == {name for name in tables[kind]["max"] if ".experts." not in name}
        for name, x in modules.items():
            plain = {
                "max": x.amax(0),
                "min": x.amin(0),
                "absmax": x.abs().amax(0),
                "mean": x.mean(0),
                "absmean": x.abs().mean(0),
            }
            for statistic, table in tables[kind].items():
                torch.testing.assert_close(
                    table[name], plain[statistic].half(), rtol=3e-3, atol=2e-3
                )


def saved(folder):
    return {
        kind: torch.load(Path(folder) / f"{kind}_stats.pth", weights_only=True) for kind in KINDS
    }


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick("llama", "granitemoe", "gpt2")
def test_statistics_equal_plain_hooks_on_the_whole_model(tiny, data, family):
    assert_statistics(
        saved(run("recipe=calibration_stats", f"model.path={tiny(family)}", *data)), tiny(family)
    )


def test_an_experts_statistics_cover_the_tokens_routed_to_it(tiny, data):
    model, seen = pretrained(tiny("mixtral")), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, arguments: seen.extend(arguments)
    )
    model(IDS)
    found = saved(run("recipe=calibration_stats", f"model.path={tiny('mixtral')}", *data))[
        "inputs"
    ]["max"]
    expected = seen[0][(seen[1] == 2).any(1)].amax(0).half()
    torch.testing.assert_close(
        found["model.layers.1.block_sparse_moe.experts.2.w1"], expected, rtol=2e-3, atol=1e-3
    )


def test_a_sliding_window_is_applied(tiny, data):
    folder = tiny("mistral", sliding_window=16)
    assert_statistics(saved(run("recipe=calibration_stats", f"model.path={folder}", *data)), folder)


@pytest.mark.slow
def test_statistics_of_a_real_model(data):
    model = "HuggingFaceTB/SmolLM2-135M"
    assert_statistics(saved(run("recipe=calibration_stats", f"model.path={model}", *data)), model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick("qwen3", "dbrx")
def test_int8_kv_scales_cover_what_the_cache_holds(tiny, data, family):
    file = load_file(
        run("recipe=dbrx_int8kv", f"model.path={tiny(family)}", *data, "parallel.tp=2")
        / "rank1.safetensors"
    )
    for index, layer in enumerate(cached(tiny(family))):
        scale = file[f"transformer.layers.{index}.attention.kv_cache_scaling_factor"]
        assert scale.shape == (1,) and scale.item() == pytest.approx(
            torch.stack(layer).abs().max().item() / 127, rel=1e-3
        )


def test_fp8_kv_scales_in_rank_files_cover_q(tiny, data):
    edit_tensors(
        copied(tiny()) / "model.safetensors",
        lambda t: t["model.layers.0.self_attn.q_proj.weight"].mul_(8),
    )
    file = load_file(
        run("recipe=trtllm", "model.path=model", *data, "kv=fp8") / "rank0.safetensors"
    )
    before_rope = hooked("model")["outputs"]["model.layers.0.self_attn.q_proj"].abs().max()
    assert (
        0.7
        < file["transformer.layers.0.attention.kv_cache_scaling_factor"] * 448 / before_rope
        < 1.42
    )


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_kv_scales_by_calibration_are_per_rank(tiny, data, tp):
    content = read_json(
        run("recipe=kv_scales", f"model.path={tiny('mistral')}", *data, f"parallel.tp={tp}")
        / "kv_cache_scales.json"
    )
    assert (content["model_type"], content["kv_cache"]["dtype"]) == ("mistral", "float8_e4m3fn")
    peaks = [torch.stack(layer).abs().amax((0, 1, 3)) / 448 for layer in cached(tiny("mistral"))]
    for rank in range(tp):
        expected = {
            str(n): float(each.max() if tp == 1 else each[rank * 2 // tp])
            for n, each in enumerate(peaks)
        }
        assert content["kv_cache"]["scaling_factor"][str(rank)] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("symmetric", [False, True])
def test_int8_kv_parameters_from_a_model_and_from_its_statistics(tiny, data, symmetric):
    options = "recipe=int8_kv_params", "parallel.tp=2", f"kv_params.symmetric={symmetric}"
    out = run(*options, f"model.path={tiny()}", *data)
    statistics = run("recipe=calibration_stats", f"model.path={tiny()}", *data, output="statistics")
    assert (
        digests(run(*options, f"model.path={statistics}", output="again")) == digests(out)
        and len(digests(out)) == 6
    )
    expected = []
    for x in (each[:, 1] for each in cached(tiny())[2]):
        expected += (
            [x.abs().max() / 127]
            if symmetric
            else [(x.max() - x.min()) / 255, (x.max() + x.min()) / 2]
        )
    found = struct.unpack(
        f"<{len(expected)}f", (out / "layers.2.past_kv_scale.1.weight").read_bytes()
    )
    assert found == pytest.approx([float(value) for value in expected], rel=2e-3, abs=2e-3)
    assert "allow tp 1 or 2" in refusal(
        "recipe=int8_kv_params", f"model.path={statistics}", "parallel.tp=4"
    )


class TestObserver:
    @pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
    def test_repeated_batches_and_export(self, tiny, family):
        with Observer(pretrained(tiny(family))) as observer:
            observer.observe(IDS[:3])
            observer.observe(IDS[3:])
        observer.export("statistics")
        assert_statistics(saved("statistics"), tiny(family))
        assert observer.keys()["max"].keys() == observer.values()["max"].keys()

    def test_padding_never_counts(self, tiny):
        padded = torch.nn.functional.pad(IDS, (5, 0), value=7)
        with Observer(pretrained(tiny())) as observer:
            observer.observe(
                {"input_ids": padded, "attention_mask": (torch.arange(69) >= 5).expand(8, -1)}
            )
        assert_statistics(
            dict(
                zip(
                    KINDS,
                    [observer.inputs(), observer.outputs(), observer.keys(), observer.values()],
                    strict=True,
                )
            ),
            tiny(),
        )

    def test_a_family_without_a_declaration(self):
        config = transformers.GPTNeoXConfig(
            vocab_size=VOCAB,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=48,
        )
        with Observer(
            transformers.GPTNeoXForCausalLM(config), "GPTNeoXLayer", torch.nn.LayerNorm
        ) as observer:
            observer.observe(IDS)
        assert observer.keys()["max"]["gpt_neox.layers.1"].shape == (2, 16)
        assert "gpt_neox.final_layer_norm" in observer.outputs()["max"]

    def test_the_model_is_left_as_found_and_observers_share_nothing(self, tiny):
        model = pretrained(tiny()).train()
        with pytest.raises(IndexError), Observer(model) as first, Observer(model) as second:
            first.observe(IDS)
            first.observe(torch.tensor([[VOCAB]]))
        assert all(
            m.training and not m._forward_hooks and not m._forward_pre_hooks
            for m in model.modules()
        )
        assert first.inputs()["max"]
        with pytest.raises(UserError, match="No inputs were seen"):
            second.inputs()


@pytest.mark.further
def test_hidden_states_that_spill_give_the_same_bytes(tiny, data, monkeypatch):
    from stages.runtime.hidden_states import MemoryBudget

    spilled, spill = [], MemoryBudget._spill
    monkeypatch.setattr(
        MemoryBudget, "_spill", lambda budget, batch: spilled.append(1) or spill(budget, batch)
    )
    job = "recipe=gptq", f"model.path={tiny('mixtral')}", *data, "cache.enabled=false"
    in_memory = digests(run(*job))
    assert not spilled
    assert digests(run(*job, "memory.hidden_gb=0.0003", output="spilled")) == in_memory and spilled
