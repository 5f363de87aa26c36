import json
import re
from contextlib import suppress

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    FAMILIES,
    IDS,
    answers,
    command,
    copied,
    digests,
    divergence,
    edit_json,
    edit_tensors,
    manifest,
    opened,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
)

from stages.numerics.quantized import Quantized

CT = "export=compressed_tensors"
SCHEMES = [
    "quant=gptq",
    "quant=gptq quant.bits=3 quant.symmetric=false quant.group_size=32",
    "quant=gptq quant.bits=2 quant.group_size=64 quant.negative_scales=true",
    "quant=gptq quant.bits=8 quant.group_size=null quant.head=true",
    "quant=w4a16 quant.group_size=32 quant.rules=[{match:*down_proj,bits:8}] "
    "quant.exclude=[*.0.self_attn.*]",
    "quant=fp8_dynamic",
    "quant=fp8_static kv=fp8",
    "quant=fp8_block",
    "quant=w8a8",
    "quant=nvfp4",
    "quant=nvfp4 quant.activations=false quant.effort=round",
    "quant=mxfp4",
]


def loaded_by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    ).requires_grad_(False)
    with suppress(
        RuntimeError
    ):  # the first call decompresses, and FP4 comes out as bfloat16 whatever was asked
        model(IDS[:1, :2])
    return torch.nn.Module.float(model)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.quick("quant=gptq", "quant=fp8_static kv=fp8", "quant=nvfp4")
def test_transformers_reads_our_weights_and_scores_them_as_we_do(tiny, data, scored, scheme):
    source = tiny(num_key_value_heads=4, num_hidden_layers=2)
    out = run("recipe=gptq", f"model.path={source}", *data, *scored, CT, *scheme.split())
    model = loaded_by_transformers(out)
    theirs = model.state_dict()
    for name, entry in opened(out).items():
        if name.endswith("weight"):
            assert relative(theirs[name], entry.read().float()) < 4e-3, name
    logits, metrics = model(IDS).logits, manifest(out)["metrics"]
    assert metrics["kl"] == pytest.approx(
        divergence(logits, pretrained(source)(IDS).logits), rel=0.1
    )
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    assert metrics["perplexity"] == pytest.approx(float(loss.exp()), rel=0.03)
    succeeds("verify", out, "--against", source)
    again = manifest(run("recipe=evaluate", f"model.path={out}", *scored, output="again"))[
        "metrics"
    ]
    assert again["kl"] == pytest.approx(metrics["kl"], rel=0.02)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="transformers dequantizes them only where there is no GPU"
)
def test_transformers_reads_fp8_blocks(tiny):
    out = run(
        "recipe=fp8", f"model.path={tiny(num_key_value_heads=4)}", "quant=fp8_block", "export=fp8"
    )
    theirs = pretrained(out).state_dict()
    assert all(
        relative(theirs[name], entry.read().float()) < 4e-3 for name, entry in opened(out).items()
    )


@pytest.mark.parametrize("family", ["qwen3", "granite", "mixtral", "granitemoe", "gpt2"])
@pytest.mark.quick("qwen3", "granitemoe")
def test_transformers_is_stopped_exactly_where_it_would_misread_a_family(tiny, scored, family):
    out = run(
        "recipe=fp8", f"model.path={tiny(family)}", *scored, "quant=w8a16", "quant.group_size=64"
    )
    if is_stopped := answers(out)["transformers"] == "does not load":
        with pytest.raises(ValueError, match="Do not load this in transformers"):
            pretrained(out)
        succeeds("verify", out, "--against", tiny(family))
        edit_json(out / "config.json", transformers_weights=None)
    theirs = divergence(
        loaded_by_transformers(out)(IDS).logits, pretrained(tiny(family))(IDS).logits
    )
    misread = theirs != pytest.approx(manifest(out)["metrics"]["kl"], rel=0.1)
    assert (
        misread == is_stopped == (family in ("granitemoe", "gpt2"))
        and not manifest(out)["warnings"]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_export_is_the_source_again(tiny, family):
    out = run(
        "recipe=convert", f"model.path={tiny(family)}", "export=hf", "export.max_shard_gb=0.001"
    )
    index, source = (
        read_json(out / "model.safetensors.index.json"),
        load_file(tiny(family) / "model.safetensors"),
    )
    assert index["weight_map"].keys() == source.keys()
    for file in set(index["weight_map"].values()):
        assert (out / file).stat().st_size <= 1e6 or len(load_file(out / file)) == 1
        assert all(
            torch.equal(tensor, source[name]) for name, tensor in load_file(out / file).items()
        )
    assert (
        not any(path.is_symlink() for path in out.iterdir()) and (out / "tokenizer.json").exists()
    )


@pytest.mark.parametrize(
    ("family", "scheme", "exports"),
    [
        ("llama", "quant=gptq", ["gptq", "awq", "compressed_tensors", "trtllm"]),
        (
            "gpt2",
            "quant=gptq quant.symmetric=false",
            ["awq", "gptq", "trtllm", "compressed_tensors"],
        ),
        ("granitemoe", "quant=gptq quant.bits=3 quant.effort=fast", ["gptq", "compressed_tensors"]),
        ("mixtral", "quant=fp8_static", ["fp8", "modelopt", "compressed_tensors", "trtllm"]),
        ("gpt2", "quant=fp8_static kv=fp8", ["fp8", "compressed_tensors", "modelopt"]),
        ("dbrx", "quant=fp8_static", ["fp8", "trtllm"]),
        ("gpt2", "quant=fp8_block", ["fp8", "compressed_tensors"]),
        ("qwen3", "quant=nvfp4 quant.effort=round", ["modelopt", "compressed_tensors"]),
        ("qwen2", "quant=w8a16", ["modelopt", "trtllm", "gptq"]),
    ],
)
@pytest.mark.further
def test_formats_convert_without_rounding_again(tiny, data, family, scheme, exports):
    def export(name):
        return [f"export={name}", *["export.gpu_arch=sm80"] * (name == "trtllm")]

    source = tiny(family, num_hidden_layers=1)
    previous = first = run(
        "recipe=base", f"model.path={source}", *data, *scheme.split(), *export(exports[0])
    )
    weights = opened(first)
    assert any(isinstance(entry, Quantized) for entry in weights.values())
    for name in [*exports[1:], exports[0]]:
        previous = run("recipe=convert", f"model.path={previous}", *export(name), output=name)
        assert json.loads(succeeds("inspect", previous, "--json"))["format"] == name
        assert all(
            torch.equal(entry.read(), weights[key].read())
            for key, entry in opened(previous).items()
        )
    assert digests(previous)["model.safetensors"] == digests(first)["model.safetensors"]
    succeeds("verify", previous, "--against", source)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.quick("v1-4", "v2-3")
def test_gptq_words_by_the_formats_own_formula(tiny, data, bits, version):
    options = (
        f"quant.bits={bits} quant.symmetric=false quant.desc_act=true quant.effort=plain "
        f"export.zero_points={version}"
    )
    out = run("recipe=gptq", f"model.path={tiny(num_hidden_layers=1)}", *data, *options.split())
    name = "model.layers.0.mlp.down_proj"
    file = load_file(out / "model.safetensors")

    def values(words):
        stream = sum(word % 2**32 << 32 * n for n, word in enumerate(words.tolist()))
        return torch.tensor(
            [stream >> n * bits & 2**bits - 1 for n in range(len(words) * 32 // bits)]
        )

    groups = file[f"{name}.g_idx"].long()
    zeros = torch.stack([values(row) for row in file[f"{name}.qzeros"]]) + (version == "v1")
    row = file[f"{name}.scales"][groups, 5].float() * (
        values(file[f"{name}.qweight"][:, 5]) - zeros[groups, 5]
    )
    assert torch.equal(row, opened(out)[f"{name}.weight"].read()[5]) and not torch.equal(
        groups, groups.sort().values
    )
    assert (
        read_json(out / "quantize_config.json")
        == read_json(out / "config.json")["quantization_config"]
    )


@pytest.mark.parametrize("symmetric", ["true", "false"])
def test_awq_words_by_the_formats_own_formula(tiny, symmetric):
    job = (
        "recipe=gptq",
        "quant.effort=round",
        f"quant.symmetric={symmetric}",
        f"model.path={tiny(num_hidden_layers=1)}",
    )
    file, name = (
        load_file(run(*job, "export=awq") / "model.safetensors"),
        "model.layers.0.mlp.down_proj",
    )

    def values(words):
        return (words[..., None] >> 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) & 15).flatten(1)

    groups = torch.arange(384) // 128
    weight = (values(file[f"{name}.qweight"]) - values(file[f"{name}.qzeros"])[groups]) * file[
        f"{name}.scales"
    ][groups].float()
    assert torch.equal(weight.T, opened(run(*job, CT, output="other"))[f"{name}.weight"].read())
    edit_json(
        "out/config.json", quantization_config={"quant_method": "awq", "bits": 4, "version": "GEMV"}
    )
    assert "only 4-bit gemm" in refusal("recipe=convert", "model.path=out")


def test_gptq_rules_name_layers_as_stored_and_as_fused(tiny):
    rules = "quant.rules=[{match:*.1.mlp.*,bits:8}]", "quant.exclude=['*.0.self_attn.[qkv]_proj']"
    out = run("recipe=gptq", f"model.path={tiny()}", "quant.effort=round", *rules)
    dynamic = read_json(out / "quantize_config.json")["dynamic"]

    def rule_for(name):
        return next(
            (rule.get("bits", "float") for key, rule in dynamic.items() if re.match(key[2:], name)),
            None,
        )

    for prefix in ("model", "language_model.model"):
        inner = (
            "0.self_attn.q_proj",
            "0.self_attn.qkv_proj",
            "1.mlp.gate_up_proj",
            "1.self_attn.q_proj",
            "11.mlp.up_proj",
        )
        assert [rule_for(f"{prefix}.layers.{name}") for name in inner] == [
            "float",
            "float",
            8,
            None,
            None,
        ]
    succeeds("verify", out, "--against", tiny())


def test_quantizing_the_head_unties_it(tiny, data):
    out = run(
        "recipe=gptq", f"model.path={tiny('qwen2', vocab_size=320)}", *data, "quant.head=true"
    )
    config = read_json(out / "config.json")
    assert not config["tie_word_embeddings"] and config["quantization_config"]["lm_head"]
    assert "lm_head.qweight" in load_file(out / "model.safetensors")


def test_static_fp8_shares_scales_within_fused_sets_and_over_experts(tiny, data):
    out = run(
        "recipe=fp8",
        f"model.path={tiny('mixtral')}",
        *data,
        "quant=fp8_static",
        "export=fp8",
        "export.act_scale=true",
    )
    file, layer = load_file(out / "model.safetensors"), "model.layers.0"
    assert len({float(file[f"{layer}.self_attn.{role}_proj.weight_scale"]) for role in "qkv"}) == 1
    assert (
        len({float(file[f"{layer}.block_sparse_moe.experts.{e}.w2.act_scale"]) for e in range(4)})
        == 1
    )
    assert (
        f"{layer}.block_sparse_moe.gate"
        in read_json(out / "config.json")["quantization_config"]["ignored_layers"]
    )


def test_gpt2s_fp8_weights_stay_transposed_and_its_kv_scales_get_the_name_that_vllm_keeps(
    tiny, data
):
    out = run(
        "recipe=fp8",
        f"model.path={tiny('gpt2')}",
        *data,
        "quant=fp8_static",
        "kv=fp8",
        "export=fp8",
    )
    file = load_file(out / "model.safetensors")
    assert (
        file["transformer.h.0.attn.c_attn.weight"].shape == (256, 768)
        and "transformer.h.0.attn.attn.k_scale" in file
    )


def test_unequal_input_scales_are_reported(tiny, data, scored):
    out = run("recipe=fp8", f"model.path={tiny()}", *data, "quant=fp8_static", "export=fp8")
    edit_tensors(
        out / "model.safetensors",
        lambda tensors: tensors["model.layers.2.self_attn.k_proj.input_scale"].mul_(2),
    )
    assert (
        "unequal input scales"
        in manifest(run("recipe=evaluate", f"model.path={out}", *scored, output="e"))["warnings"][0]
    )


def test_a_float_checkpoint_marked_fp8_is_quantized_as_it_loads(tiny, scored):
    model = copied(tiny())
    edit_json(
        model / "config.json",
        quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"},
    )
    assert "evaluate.reference" in refusal("recipe=evaluate", f"model.path={model}", *scored)
    loading = run("recipe=evaluate", f"model.path={model}", *scored, f"evaluate.reference={tiny()}")
    listing = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "modules_to_not_convert": ["model.layers.0", "o_proj"],
    }
    edit_json(model / "config.json", quantization_config=listing)
    rounded = [name for name, entry in opened(model).items() if isinstance(entry, Quantized)]
    assert len(rounded) == 12 and not any(".0." in name or "o_proj" in name for name in rounded)
    ahead = run(
        "recipe=fp8", f"model.path={tiny()}", *scored, "quant.weights=tensor", output="ahead"
    )
    assert manifest(loading)["metrics"]["kl"] == pytest.approx(
        manifest(ahead)["metrics"]["kl"], rel=0.15
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "llama",
            "quant.group_size=96",
            "Groups of 96 do not divide the 256 inputs of model.layers.0.self_attn.q_proj",
        ),
        ("llama", "quant.group_size=192", "quant.group_size=128 fits"),
        (
            "llama",
            "parallel.tp=2 quant.group_size=128",
            "groups of 128 (quant.group_size=64 fits). This model allows tp 1.",
        ),
        ("llama", "quant.exclude=[*nothing]", "matches no linear layer"),
        ("llama", "quant.exclude=[*k_proj]", "which engines fuse"),
        ("llama", "quant.rules=[{match:*up_proj,bits:8}]", "which engines fuse"),
        ("llama", "quant.bits=9", "quant.bits must be 2, 3, 4, 5, 6, 7 or 8"),
        (
            "llama",
            "kv=fp8",
            "cannot hold FP8 KV scales. Make it with kv=none. export=trtllm and export=comp",
        ),
        (
            "llama",
            "export=fp8",
            "export=compressed_tensors, export=gptq and export=awq would hold it",
        ),
        ("llama", f"quant.desc_act=true {CT}", "cannot hold a g_idx"),
        ("llama", "quant.symmetric=false quant.zero_range=full", "export.zero_points=v2"),
        ("llama", "quant=fp8_dynamic export=fp8", "cannot hold FP8 per channel"),
        ("llama", "quant=fp8_block export=fp8", "blocks of 128 rows"),
        ("llama", "quant=none", "cannot hold a float model"),
        ("mixtral", "quant.exclude=[*experts.1.*]", "Quantize all their projections alike"),
        ("dbrx", "quant.bits=4", "export=trtllm would hold it"),
        (
            "mixtral",
            f"quant=fp8_static quant.weights=channel {CT} engine=vllm",
            "refuses FP8 experts unless",
        ),
        (
            "llama",
            f"quant.scale_precision=float32 {CT}",
            "would be rounded when stored as bfloat16",
        ),
        ("llama", f"kv=fp8 kv.per_rank=true {CT}", "a KV scale for each rank"),
    ],
)
def test_refusals_come_while_planning(tiny, family, options, message):
    assert (
        message
        in command("plan", "recipe=gptq", f"model.path={tiny(family)}", *options.split()).err
    )


def test_a_config_that_departs_from_the_source_fails_verify(tiny):
    out = run("recipe=fp8", f"model.path={tiny()}")
    (out / "quantkiln.json").unlink()
    edit_json(out / "config.json", rms_norm_eps=0.1)
    assert "norm_eps as 0.1" in command("verify", out, "--against", tiny()).out


def test_kv_scales_of_another_type_are_not_taken_for_fp8(tiny, data):
    out = run("recipe=fp8", f"model.path={tiny()}", *data, "kv=fp8")
    config = read_json(out / "config.json")["quantization_config"]
    edit_json(
        out / "config.json",
        quantization_config=config | {"kv_cache_scheme": {"type": "int", "num_bits": 8}},
    )
    assert "not for FP8" in refusal("recipe=convert", f"model.path={out}")


def test_a_source_that_was_replaced_is_no_reference(tiny, scored):
    out = run("recipe=fp8", f"model.path={copied(tiny())}")
    edit_tensors("model/model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert "model.safetensors has changed since" in refusal(
        "recipe=evaluate", f"model.path={out}", *scored
    )


def test_a_packed_layer_without_its_shape_is_refused(tiny):
    out = run(
        "recipe=gptq", "quant.effort=round", "export=compressed_tensors", f"model.path={tiny()}"
    )
    edit_tensors(
        out / "model.safetensors",
        lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_shape"),
    )
    assert "up_proj.weight_shape" in refusal("recipe=convert", f"model.path={out}")
