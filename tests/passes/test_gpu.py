"""The passes on a GPU if there is one, and else on a stand-in for it."""

import gc
import json
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from mock_gpu import CUDA, memory, mock_gpu
from support import VOCAB, digests, manifest, refusal, run, succeeds, write_ids

import quantkiln
from pipeline.precision import full_precision
from stages.numerics.device_check import checked
from stages.numerics.moments import Moments
from stages.numerics.products import add_gram, mirrored
from stages.numerics.sweep import compiled_block, sweep
from stages.passes.footprint import CONTEXT_BYTES
from stages.runtime.hidden_states import Kept, MemoryBudget

SLOW = pytest.mark.slow


def test_the_stand_in_refuses_mixed_devices_and_counts_waits():
    with mock_gpu() as waits:
        there = torch.ones(3, device=CUDA) * torch.tensor(2)
        with pytest.raises(AssertionError, match="both devices"):
            there + torch.ones(3)
        assert there.is_cuda and not waits
        assert (float(there.sum()), there.cpu().is_cuda, waits.total()) == (6, False, 2)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt2", "quant=gptq quant.effort=best quant.symmetric=false quant.head=true"),
        pytest.param("granitemoe", "quant=fp8_static quant.effort=full kv=fp8", marks=SLOW),
        pytest.param("granitemoe", "quant=gptq quant.effort=best", marks=SLOW),
        pytest.param("granitemoe", "quant=nvfp4", marks=SLOW),
        pytest.param("qwen2", "quant=gguf quant.type=IQ3_XXS", marks=SLOW),
        pytest.param("llama", "quant=mxfp4 quant.effort=fast", marks=SLOW),
        pytest.param("llama", "quant=gptq quant.desc_act=true kv=int8", marks=SLOW),
    ],
)
@pytest.mark.slow
def test_a_gpu_scores_what_the_cpu_does(tiny, data, family, scheme):
    # The devices may multiply in different dtypes. On the few calibration tokens, that alone moves
    # a KL by a sixth.
    # With experts, the few tokens whose routing flips decide the KL, so it takes many to settle.
    held_out = torch.randint(VOCAB, (96, 64), generator=torch.Generator().manual_seed(2))
    scored = f"evaluate.path={write_ids(Path('held_out.jsonl'), held_out)}", "evaluate.samples=96"
    job = (
        "recipe=evaluate",
        f"model.path={tiny(family, num_hidden_layers=2)}",
        *data,
        *scored,
        *scheme.split(),
    )
    with nullcontext() if torch.cuda.is_available() else mock_gpu():
        spilling = manifest(run(*job, "device=cuda", "memory.hidden_gb=0.0003", output="gpu"))
    assert spilling["machine"]["device"] == "cuda"
    assert spilling["metrics"]["kl"] == pytest.approx(
        manifest(run(*job, "device=cpu"))["metrics"]["kl"], rel=0.1
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts waits")
@pytest.mark.further
def test_the_solver_waits_no_more_often_for_more_batches_or_experts(tiny, data):
    def waits(samples, experts):
        model = tiny(
            "mixtral",
            num_hidden_layers=2,
            hidden_size=64,
            intermediate_size=64,
            num_local_experts=experts,
        )
        job = (
            "recipe=gptq",
            "quant.group_size=32",
            "export=compressed_tensors",
            f"model.path={model}",
            *data,
        )
        with mock_gpu() as counts:
            run(
                *job,
                f"data.samples={samples}",
                "device=cuda",
                "evaluate.enabled=false",
                output=f"out{samples}",
            )
        # Reading weights, embedding samples, and running transformers' own experts once.
        needed = (
            "Runner.",
            "ReferenceLinear.to",
            "OuterModel.",
            "LazyWeight.",
            "bytes_of",
            "check_layer",
        )
        return {name: count for name, count in counts.items() if not name.startswith(needed)}

    waits(1, 2)  # which makes what is made only once
    few, many = waits(2, 2), waits(4, 6)
    # The number of each expert's tokens is a shape. It is fetched once for each batch, layer and
    # stream.
    assert many.pop("Routing.by_expert") - few.pop("Routing.by_expert") <= 2 * 2 * 2
    assert few == many and "Factors.of.<locals>.try_factorizing" in few


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_sums_a_wide_hessian_in_strips(dtype):
    rows = torch.randn(16, 2100, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    with nullcontext() if torch.cuda.is_available() else mock_gpu():
        device = "cuda" if torch.cuda.is_available() else CUDA
        add_gram(total := torch.zeros(2100, 2100, device=device), rows.to(device), dtype)
        assert not total[2048:, :2048].any()
        assert torch.allclose(mirrored(total).cpu(), rows.T @ rows, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the faults are put into the stand-in")
@pytest.mark.parametrize("fault", ["float32 sums", "a solved layer"])
def test_a_gpu_that_computes_otherwise_stops_the_run(tiny, data, monkeypatch, fault):
    def like_tf32(total, left, right, _):
        total.addmm_(*((each.half().float() if each.is_cuda else each) for each in (left.T, right)))

    def without_feedback(weights, steps, feedback, *rest):
        return sweep(weights, steps, feedback * (not feedback.is_cuda), *rest)

    checked.cache_clear()
    faults = {
        "float32 sums": ("products.add_product", like_tf32),
        "a solved layer": ("gptq.sweep", without_feedback),
    }
    monkeypatch.setattr(f"stages.numerics.{faults[fault][0]}", faults[fault][1])
    with mock_gpu():
        assert f"In a trial of {fault}, cuda:99" in refusal(
            "recipe=gptq", f"model.path={tiny()}", *data, "device=cuda"
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts waits")
@pytest.mark.further
def test_scales_are_searched_on_the_gpu_and_plain_rounding_is_not(tiny):
    job = "quant.effort=round", f"model.path={tiny(num_hidden_layers=1)}", "workers=1"
    for recipe, is_there in (("gguf", True), ("gptq", False)):
        with mock_gpu() as waits:
            there = digests(run(f"recipe={recipe}", *job, "device=cuda", output=recipe))
        assert any(name.startswith("_computed_on") for name in waits) == is_there
        assert there == digests(run(f"recipe={recipe}", *job, "device=cpu", output=f"{recipe}-cpu"))


@pytest.mark.parametrize(
    "setting", ["torch.set_float32_matmul_precision('medium')", "cuda.fp32_precision = 'tf32'"]
)
def test_a_run_computes_in_full_precision_and_restores_the_callers(
    tiny, data, monkeypatch, setting
):
    cuda, cpu, seen, add = (
        torch.backends.cuda.matmul,
        torch.backends.mkldnn.matmul,
        set(),
        Moments.add,
    )

    def state():
        return cuda.fp32_precision, cpu.fp32_precision, torch.is_autocast_enabled("cpu")

    monkeypatch.setattr(
        Moments, "add", lambda *arguments: seen.add((*state(), cuda.allow_tf32)) or add(*arguments)
    )
    with full_precision(), torch.autocast("cpu"):
        exec(setting)
        before = state()
        run(
            "recipe=gptq",
            f"model.path={tiny(num_hidden_layers=1)}",
            *data,
            "evaluate.enabled=false",
        )
        assert (
            state() == before and before[0] == "tf32" and seen == {("ieee", "ieee", False, False)}
        )


stand_in_only = pytest.mark.skipif(
    torch.cuda.is_available(), reason="only the stand-in is measured"
)
WIDE = {"hidden_size": 256, "intermediate_size": 1024}
MANY_EXPERTS = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 48}


@stand_in_only
@pytest.mark.parametrize(
    ("family", "sizes", "job"),
    [
        ("llama", WIDE, "recipe=gptq quant.effort=fast"),
        pytest.param("llama", WIDE, "recipe=gguf", marks=SLOW),
        pytest.param(
            "llama",
            {"intermediate_size": 256},
            "recipe=gguf quant.type=IQ2_XS quant.effort=fast",
            marks=SLOW,
        ),
        pytest.param("llama", WIDE, "recipe=gptq quant.bits=3 quant.effort=best", marks=SLOW),
        pytest.param("llama", WIDE, "recipe=fit export=gguf budget.bits=4", marks=SLOW),
        pytest.param("llama", WIDE, "recipe=gguf quant.effort=round", marks=SLOW),
        ("llama", WIDE, "recipe=gguf quant.effort=round quant.type=IQ2_M evaluate.enabled=false"),
        pytest.param(
            "llama", WIDE | {"vocab_size": 30000}, "recipe=fp8 evaluate.enabled=true", marks=SLOW
        ),
        pytest.param("mixtral", MANY_EXPERTS, "recipe=gptq export=compressed_tensors", marks=SLOW),
        pytest.param(
            "mixtral", MANY_EXPERTS, "recipe=fp8 kv=fp8 evaluate.enabled=false", marks=SLOW
        ),
    ],
)
@pytest.mark.quick("llama-sizes0-recipe=gptq quant.effort=fast")
def test_the_plan_is_never_under_the_peak(tiny, data, scored, monkeypatch, family, sizes, job):
    if (
        "IQ" not in job
    ):  # on other grids the plain routine takes no memory to speak of, and minutes on the stand-in
        monkeypatch.setattr(
            "stages.numerics.sweep.checked_kernel", lambda *_: (compiled_block, None)
        )
        monkeypatch.setattr("mock_gpu.numpy", torch._C.TensorBase.numpy)
    model = tiny(family, num_hidden_layers=2 if family == "mixtral" else 1, **sizes)
    words = *job.split(), f"model.path={model}", *data, "device=cuda", "workers=1"
    words += () if "enabled=false" in job else scored
    planned = json.loads(succeeds("plan", *words, "--json"))["gpu_memory"] - CONTEXT_BYTES
    with mock_gpu():
        checked(CUDA)
        gc.collect()
        memory.peak = before = memory.used
        run(*words)
    assert memory.peak - before <= planned < 5 * (memory.peak - before)


@pytest.mark.parametrize(
    ("config", "job", "most"),
    [
        ("qwen3", "recipe=gguf", 22e9),
        ("qwen3", "recipe=fit budget.bits=5", 22e9),
        pytest.param("deepseek_v3", "recipe=gguf", 75e9, marks=SLOW),
        pytest.param("deepseek_v3", "recipe=fit budget.bits=5", 75e9, marks=SLOW),
    ],
)
@stand_in_only
def test_a_large_model_fits_a_card_and_its_time_is_not_this_processors(config, job, most):
    """Qwen3-32B, and transformers' default DeepSeek-V3, which has the real one's sizes."""
    sizes = {
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
    }
    sizes = sizes | {"num_key_value_heads": 8, "head_dim": 128} if config == "qwen3" else {}
    transformers.AutoConfig.for_model(config, dtype="bfloat16", **sizes).save_pretrained("model")
    planned = quantkiln.plan(*recipe_and_keys(f"{job} model.path=model device=cuda"))
    assert planned.gpu_memory <= most
    assert (
        planned.gpu_operations > 2 * 31e9 * 131_072
    )  # each active weight multiplies and adds for each token
    assert (
        planned.seconds >= planned.gpu_operations / 50e12
        and "50 TFLOP a second" in planned._repr_html_()
    )


def recipe_and_keys(words):
    keys = dict(word.split("=") for word in words.split())
    return keys.pop("recipe"), {
        key: int(value) if value.isdigit() else value for key, value in keys.items()
    }


@stand_in_only
@pytest.mark.parametrize("effort", ["full", pytest.param("best", marks=SLOW)])
@pytest.mark.further
def test_sums_and_states_that_leave_a_small_card_wait_in_ram_and_change_no_byte(
    tiny, data, monkeypatch, effort
):
    model = tiny("mixtral", num_hidden_layers=1, hidden_size=64, intermediate_size=512)
    job = (
        "recipe=gptq",
        f"quant.effort={effort}",
        "quant.group_size=32",
        "export=compressed_tensors",
        *data,
    )
    job += f"model.path={model}", "device=cuda", "evaluate.enabled=false", "cache.enabled=false"

    def peak_and_digests(*words, output):
        with mock_gpu():
            checked(CUDA)
            gc.collect()
            memory.peak = memory.used
            return digests(run(*job, *words, output=output)), memory.peak

    roomy, high = peak_and_digests(output="roomy")
    monkeypatch.setattr("stages.passes.footprint.ASSUMED_CARD_BYTES", 1000)
    monkeypatch.setattr(MemoryBudget, "_spill", None)
    cramped, low = peak_and_digests("memory.hidden_gb=1e-9", output="cramped")
    assert cramped == roomy and low < 0.7 * high
    assert (
        manifest("roomy")["machine"]["gpu"] == "a stand-in"
        and "gguf" in manifest("roomy")["libraries"]
    )


def test_experts_read_only_their_own_tokens_from_the_disk(tiny, data, monkeypatch):
    whole_reads, read = Counter(), Kept.__call__
    monkeypatch.setattr(Kept, "__call__", lambda kept: whole_reads.update([experts]) or read(kept))
    monkeypatch.setattr("stages.passes.expert_step.experts_together", lambda *_: 1)
    for experts in (2, 6):
        model = tiny(
            "mixtral",
            num_hidden_layers=1,
            hidden_size=64,
            intermediate_size=32,
            num_local_experts=experts,
        )
        job = (
            "recipe=gptq",
            "quant.group_size=32",
            "export=compressed_tensors",
            f"model.path={model}",
            *data,
        )
        run(*job, "memory.hidden_gb=1e-9", "evaluate.enabled=false", output=f"out{experts}")
    batches = (
        4 + 4
    )  # of the text and of the openings. An expert reads back its own activations once for each
    assert whole_reads[6] - whole_reads[2] == (6 - 2) * batches


@stand_in_only
@pytest.mark.further
def test_gradients_on_a_gpu_take_no_kernel_that_adds_in_any_order(tiny, data, monkeypatch):
    backends, scatters, grad, scatter = set(), set(), torch.autograd.grad, torch.Tensor.index_add_

    def differentiating(*arguments, **options):
        backends.add(
            torch.backends.cuda.flash_sdp_enabled()
            or torch.backends.cuda.mem_efficient_sdp_enabled()
        )
        return grad(*arguments, **options)

    def scattering(total, axis, places, values):
        scatters.add(total.is_cuda and len(set(places.tolist())) < len(places))
        return scatter(total, axis, places, values)

    monkeypatch.setattr(torch.autograd, "grad", differentiating)
    monkeypatch.setattr(torch.Tensor, "index_add_", scattering)
    job = (
        "recipe=gptq",
        "quant.effort=best",
        "quant.rotate=none",
        "quant.group_size=32",
        "evaluate.enabled=false",
    )
    with mock_gpu():
        run(
            *job,
            f"model.path={tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64)}",
            *data,
            "device=cuda",
        )
    assert backends == scatters == {False} and torch.backends.cuda.flash_sdp_enabled()
