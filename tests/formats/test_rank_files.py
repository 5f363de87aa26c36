import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file
from support import (
    EXPERT_FAMILIES,
    FAMILIES,
    IDS,
    SHARED,
    command,
    copied,
    digests,
    edit_json,
    edit_tensors,
    engine,
    manifest,
    needs_shared,
    opened,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
)
from torch.nn.utils import parameters_to_vector, vector_to_parameters

SM80 = "export.gpu_arch=sm80"


def summary(tensor):
    digest = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {digest}"


def filled(source, weights):
    """transformers' model with these weights.

    A copy whose values count up tells where the family keeps each.
    """
    model = pretrained(source)
    values = parameters_to_vector(model.parameters())
    vector_to_parameters(torch.arange(len(values), dtype=torch.float32), model.parameters())
    model.save_pretrained("places")
    for name, places in opened("places").items():
        values[places.read().long()] = weights[name].read().float()
    vector_to_parameters(values, model.parameters())
    return model


@needs_shared
@pytest.mark.parametrize("case", ["tp1", "tp2_pp2", "tp1_w8a16", "tp2_w4a16"])
def test_the_dbrx_converters_own_output(case):
    golden = read_json(SHARED / "golden/converter.json")[case]
    out = run(*golden["overrides"].split(), f"model.path={SHARED}/fixtures/dbrx-tiny")
    assert read_json(out / "config.json") == golden["config"]
    written = {
        path.name: {name: summary(t) for name, t in load_file(path).items()}
        for path in out.glob("rank*")
    }
    assert written == golden["files"]


@needs_shared
def test_the_redrafter_converters_own_output(tiny):
    golden = read_json(SHARED / "golden/converter.json")["redrafter_tp2"]
    base = run(
        "recipe=trtllm",
        f"model.path={tiny(vocab_size=320)}",
        "dtype=float16",
        "parallel.tp=2",
        output="base",
    )
    out = run(
        "recipe=redrafter", f"model.path={base}", f"drafter.path={SHARED}/fixtures/drafter-tiny"
    )
    assert read_json(out / "config.json").items() >= golden["config"].items()
    for file, expected in golden["files"].items():
        assert {
            name: summary(t) for name, t in load_file(out / file).items() if "drafter" in name
        } == expected


LAYOUTS = [
    "tp=1",
    "tp=2 pp=2 embedding=vocab",
    "tp=4 pp=3 embedding=hidden",
    "tp=8 embedding=vocab",
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick("qwen3", "gpt2", "dbrx")
def test_rank_files_give_transformers_logits(tiny, family):
    expected = pretrained(tiny(family))(IDS[:2]).logits
    for number, layout in enumerate(
        LAYOUTS + ["tp=4 moe_ep=2", "tp=4 moe_tp=1"] * (family in EXPERT_FAMILIES)
    ):
        sizes = [f"parallel.{size}" for size in layout.split()]
        out = run(
            "recipe=trtllm",
            f"model.path={tiny(family)}",
            "dtype=float32",
            *sizes,
            output=f"out{number}",
        )
        assert relative(engine(out).logits(IDS[:2]), expected) < 1e-4, layout


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_rotary_scaling_is_carried_over(tiny, scaling):
    model = copied(tiny())
    edit_json(
        model / "config.json",
        rope_parameters=scaling | {"rope_theta": 1e4, "original_max_position_embeddings": 64},
    )
    out = run("recipe=trtllm", f"model.path={model}", "dtype=float32")
    assert relative(engine(out).logits(IDS[:2]), pretrained(model)(IDS[:2]).logits) < 1e-4


# Where compressed_tensors cannot give the same weights.
OTHER_ROUTES = {
    # It cannot hold these experts: one rank, without a kernel layout.
    "dbrx": "export.gpu_arch=any",
    # Gpu_arch=any is rounded rank by rank.
    "granitemoe": f"recipe=trtllm_shard_first parallel.tp=2 {SM80}",
}


@pytest.mark.parametrize(
    ("family", "options", "algorithm"),
    [
        ("llama", f"quant=w4a16 {SM80} parallel.tp=2", "W4A16"),
        ("gpt2", "quant=w8a16 export.gpu_arch=sm90 parallel.tp=4", "W8A16"),
        (
            "dbrx",
            "quant=w4a16 export.gpu_arch=sm90 parallel.tp=2 parallel.moe_ep=2 kv=int8",
            "W4A16",
        ),
        ("granitemoe", "quant=w8a16 export.gpu_arch=any parallel.tp=2", "W8A16"),
        ("mixtral", f"quant=w8a16 export.weight_only_plugin=false {SM80}", "W8A16"),
        (
            "qwen3",
            f"quant=w4a16 {SM80} parallel.tp=4 quant.exclude=[*.1.self_attn.o_proj]",
            "W4A16",
        ),  # pads the MLP
        (
            "gpt2",
            f"quant=gptq quant.group_size=64 quant.symmetric=false {SM80} parallel.tp=2",
            "W4A16_GPTQ",
        ),
        (
            "mixtral",
            "quant=gptq quant.group_size=64 export.gpu_arch=any parallel.tp=2",
            "W4A16_AWQ",
        ),
        ("granite", f"quant=gptq quant.bits=8 {SM80} parallel.tp=1 parallel.pp=2", "W8A16_GPTQ"),
        ("dbrx", "quant=fp8_static kv=fp8 parallel.tp=4", "FP8"),
        ("qwen2", "quant=fp8_dynamic parallel.tp=2", "FP8_PER_CHANNEL_PER_TOKEN"),
        ("gpt2", "recipe=w8a8 export=trtllm parallel.tp=2", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"),
    ],
)
@pytest.mark.quick(
    "dbrx-quant=w4a16 export.gpu_arch=sm90 parallel.tp=2 parallel.moe_ep=2 kv=int8-W4A16",
    "llama-quant=w4a16 export.gpu_arch=sm80 parallel.tp=2-W4A16",
)
def test_quantized_rank_files_pass_verify(tiny, data, family, options, algorithm):
    out = run("recipe=trtllm", f"model.path={tiny(family)}", *data, *options.split())
    assert read_json(out / "config.json")["quantization"]["quant_algo"] == algorithm
    succeeds("verify", out, "--against", tiny(family))
    quant = [word for word in options.split() if word.startswith(("recipe", "quant"))]
    route = OTHER_ROUTES.get(family, "export=compressed_tensors").split()
    other = run(
        "recipe=trtllm", f"model.path={tiny(family)}", *data, *quant, *route, output="other"
    )
    assert (
        relative(engine(out).logits(IDS[:2]), filled(tiny(family), opened(other))(IDS[:2]).logits)
        < 1e-4
    )


def test_the_plain_forms_hold_what_the_format_page_says(tiny):
    model, name = f"model.path={tiny()}", "transformer.layers.0.attention.dense"
    source = load_file(tiny() / "model.safetensors")[
        "model.layers.0.self_attn.o_proj.weight"
    ].float()
    plain = load_file(
        run("recipe=trtllm", model, "quant=w8a16", "export.weight_only_plugin=false")
        / "rank0.safetensors"
    )
    assert (
        relative((plain[f"{name}.weight"] * plain[f"{name}.per_channel_scale"].float()).T, source)
        < 0.02
    )
    options = ["quant=gptq", "quant.effort=round", "quant.symmetric=false", "export.gpu_arch=any"]
    awq = load_file(run("recipe=trtllm", model, *options, output="awq") / "rank0.safetensors")
    pairs = awq[f"{name}.weight"]
    codes = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1)
    scales, zero = (
        t.float().repeat_interleave(128, 1)
        for t in (awq[f"{name}.weights_scaling_factor"], awq[f"{name}.zero"].T)
    )
    assert relative(codes * scales + zero, source) < 0.12


class TestVerifyFails:
    @pytest.fixture
    def out(self, tiny):
        out = run(
            "recipe=trtllm",
            f"model.path={tiny('dbrx')}",
            "quant=w4a16",
            "parallel.tp=2",
            "export.gpu_arch=sm90",
        )
        (out / "quantkiln.json").unlink()  # or its digests would tell at once
        assert self.verdict(out, tiny).code == 0
        return out

    def verdict(self, out, tiny, arch="sm90"):
        return command("verify", out, "--against", tiny("dbrx"), "--gpu-arch", arch)

    def test_swapped_shards(self, out, tiny):
        for old, new in (("rank0", "x"), ("rank1", "rank0"), ("x", "rank1")):
            (out / f"{old}.safetensors").rename(out / f"{new}.safetensors")
        assert "is not the source's tensor" in self.verdict(out, tiny).out

    def test_a_wrong_kernel_layout(self, out, tiny):
        (out / "quantkiln.json").unlink(missing_ok=True)
        result = self.verdict(out, tiny, "sm80")
        assert result.code == 1 and "q_proj.weight is not the source's tensor" in result.out

    def test_a_wrong_rotary_base(self, out, tiny):
        edit_json(out / "config.json", rotary_base=10000)
        assert "Run rank by rank, layer 0 is off" in self.verdict(out, tiny).out

    def test_one_ranks_norm(self, out, tiny):
        edit_tensors(
            out / "rank1.safetensors", lambda tensors: tensors["transformer.ln_f.weight"].mul_(1.5)
        )
        assert "copies of model.norm.weight differ" in self.verdict(out, tiny).out


@pytest.mark.parametrize("family", ["gpt2", "granitemoe"])
@pytest.mark.parametrize("quant", [(), ("quant=w8a16", SM80)], ids=["float", "int8"])
@pytest.mark.quick("float-gpt2", "int8-granitemoe")
def test_resharding_equals_a_direct_conversion(tiny, family, quant):
    direct = (
        "recipe=trtllm",
        f"model.path={tiny(family, **({} if family == 'gpt2' else {'intermediate_size': 256}))}",
        *quant,
    )
    previous = run(*direct, "parallel.tp=2", "parallel.embedding=vocab", output="start")
    for number, layout in enumerate(
        [("parallel.tp=4", "parallel.pp=2", "parallel.embedding=hidden"), ("parallel.tp=1",)]
    ):
        previous = run(
            "recipe=reshard", f"model.path={previous}", *layout, output=f"resharded{number}"
        )
        assert digests(previous) == digests(run(*direct, *layout, output=f"direct{number}"))


def test_scales_that_differ_by_rank_split_further_but_do_not_merge(tiny):
    first = run(
        "recipe=trtllm_shard_first",
        f"model.path={tiny()}",
        "quant=w8a16",
        SM80,
        "parallel.tp=2",
        "dtype=float32",
    )
    assert "differ by rank" in refusal("recipe=reshard", f"model.path={first}", "parallel.tp=1")
    first = run(
        "recipe=trtllm_shard_first",
        f"model.path={tiny('gpt2')}",
        "quant=w8a16",
        SM80,
        "parallel.tp=2",
        output="two",
    )
    further = run("recipe=reshard", f"model.path={first}", "parallel.tp=4", output="four")
    assert relative(engine(further).logits(IDS[:1]), engine(first).logits(IDS[:1])) < 1e-5


def test_kv_scales_that_merge_take_the_largest(tiny, data):
    name = "transformer.layers.1.attention.kv_cache_scaling_factor"
    two = run(
        "recipe=dbrx_int8kv",
        f"model.path={tiny()}",
        *data,
        "kv.per_rank=true",
        "parallel.tp=2",
        output="two",
    )
    scales = [load_file(two / f"rank{rank}.safetensors")[name] for rank in range(2)]
    one = run("recipe=reshard", f"model.path={two}", "parallel.tp=1")
    assert scales[0] != scales[1] and load_file(one / "rank0.safetensors")[name] == max(scales)


def test_rank_files_of_another_tool_are_resharded_from_their_config_alone(tiny):
    source = ("recipe=trtllm", f"model.path={tiny('qwen2')}", "quant=w8a16", SM80)
    foreign = run(*source, "parallel.tp=2", output="foreign")
    for name in ("quantkiln.json", "source_config.json"):
        (foreign / name).unlink()
    assert "model.gpu_arch" in refusal(
        "recipe=reshard", f"model.path={foreign}", "parallel.tp=1", SM80
    )
    out = run("recipe=reshard", f"model.path={foreign}", "parallel.tp=1", "model.gpu_arch=sm80")
    assert digests(out).items() < digests(run(*source, output="direct")).items()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "llama",
            "parallel.tp=3",
            "parallel.tp=3 cannot split 8 attention heads. This model allows tp 1, 2, 4 or 8.",
        ),
        ("llama", "parallel.pp=4", "cannot split 3 layers"),
        ("llama", "parallel.tp=2 parallel.moe_ep=2", "has no experts"),
        ("dbrx", "parallel.tp=8 parallel.moe_ep=8", "cannot split 4 experts"),
        ("dbrx", "parallel.tp=4 parallel.moe_ep=3", "Set one, to 1, 2 or 4"),
        ("dbrx", f"parallel.tp=4 quant=w8a16 {SM80}", "tp 1 or 2, or moe_ep 2 or 4 at tp 4"),
        ("llama", "quant=w8a16", "export.gpu_arch is required"),
        ("llama", "quant=w8a16 export.gpu_arch=sm100", "Use export.gpu_arch=any"),
        ("llama", "quant=w4a16 export.weight_only_plugin=false", "8 bits only"),
        ("llama", f"quant=gptq quant.bits=3 {SM80}", "cannot hold INT3"),
        ("llama", f"quant=gptq quant.desc_act=true {SM80}", "quant.desc_act=false"),
        ("qwen3", "quant=fp8_dynamic", "has no experts, q/k norm"),
        ("llama", "export.moe_renorm_mode=1", "does not apply"),
        ("llama", "export.rotary_scaling={type:cubic,factor:2}", "Rotary scaling needs a type"),
        (
            "llama",
            f"quant=w8a16 {SM80} parallel.pp=3 quant.exclude=[*.1.mlp.*]",
            "every pipeline stage",
        ),
    ],
)
def test_refusals_teach(tiny, family, options, message):
    assert message in refusal("recipe=trtllm", f"model.path={tiny(family)}", *options.split())


def test_export_options_reach_the_config(tiny):
    options = (
        "logits_dtype=float16 moe_renorm_mode=0 dense_context_fmha=true "
        "rotary_scaling={type:linear,factor:2.0}"
    )
    words = [f"export.{option}" for option in options.split()]
    config = json.loads(
        succeeds("plan", "recipe=trtllm", f"model.path={tiny('dbrx')}", *words, "--config")
    )
    assert (
        config["logits_dtype"],
        config["moe"]["normalization_mode"],
        config["dense_context_fmha"],
    ) == (
        "float16",
        0,
        True,
    )
    assert config["rotary_scaling"] == {"type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "change", "warning"),
    [
        ("mistral", {"sliding_window": 16}, "sliding window"),
        ("qwen3", {"rms_norm_eps": 1e-6}, "epsilon of 1e-5"),
    ],
)
def test_what_the_format_cannot_say_is_in_the_verdict(tiny, family, change, warning):
    summary = succeeds("run", "recipe=trtllm", f"model.path={tiny(family, **change)}")
    assert warning in summary.partition("Loads, with a difference, in: TensorRT-LLM")[2]


@needs_shared
def test_planning_the_released_dbrx_from_its_config():
    model = f"model.path={SHARED}/fixtures/dbrx-132b-config"
    files = json.loads(succeeds("plan", "recipe=dbrx_int8kv", model, "parallel.tp=8", "--json"))[
        "files"
    ]
    assert len(files) == 8 and all(33e9 < file["bytes"] < 35e9 for file in files.values())
    assert (
        "allows tp 1, 2, 4, 8, 16, 24 or 48"
        in command("plan", "recipe=dbrx_int8kv", model, "parallel.tp=5").err
    )
    assert "no weights" in refusal("recipe=dbrx_int8kv", model)


def test_without_a_new_tp_the_rest_of_a_layout_stays(tiny):
    direct = (
        "recipe=trtllm",
        f"model.path={tiny('mixtral')}",
        "parallel.tp=4",
        "parallel.embedding=vocab",
    )
    start = run(*direct, "parallel.pp=2", output="start")
    changed = run("recipe=reshard", f"model.path={start}", "parallel.pp=1", "parallel.moe_ep=2")
    assert digests(changed) == digests(run(*direct, "parallel.moe_ep=2", output="direct"))


def test_what_rank_files_record_is_neither_overruled_nor_lost(tiny, scored):
    scaling = "export.rotary_scaling={type:linear,factor:2.0}"
    out = run("recipe=trtllm", f"model.path={tiny()}", "quant=w8a16", SM80, scaling)
    assert "laid out for sm80, not sm90" in refusal(
        "recipe=reshard", f"model.path={out}", "model.gpu_arch=sm90"
    )
    assert "would lose the rotary_scaling" in refusal("recipe=convert", f"model.path={out}")
    scores = run("recipe=evaluate", f"model.path={out}", *scored, output="scores")
    assert "leaves out the rotary_scaling" in manifest(scores)["warnings"][0]
    edit_json(out / "config.json", quantization={"quant_algo": "W8A16", "clamp_val": [-8, 8]})
    again = run("recipe=reshard", f"model.path={out}", "parallel.tp=2", output="again")
    assert read_json(again / "config.json")["quantization"]["clamp_val"] == [-8, 8]


def test_groups_need_the_plugin(tiny):
    options = "quant=w8a16", "quant.group_size=64", "export.weight_only_plugin=false", SM80
    assert "per channel" in refusal("recipe=trtllm", f"model.path={tiny()}", *options)


def test_offsets_that_are_no_whole_steps_are_refused(tiny):
    job = "recipe=trtllm", "quant=gptq", "quant.effort=round", "export.gpu_arch=sm80"
    output = run(*job, "quant.symmetric=false", f"model.path={tiny(num_hidden_layers=1)}")
    (output / "quantkiln.json").unlink()
    assert command("verify", output).code == 0

    def shift(tensors):
        name = "transformer.layers.0.mlp.fc."
        tensors[f"{name}zero"] += 0.4 * tensors[f"{name}weights_scaling_factor"]

    edit_tensors(output / "rank0.safetensors", shift)
    assert "no whole number of steps" in command("verify", output).out
