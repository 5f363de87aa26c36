"""GGUF files, read by the gguf package and by ourselves. tests/engines/test_llama_cpp.py has the
real engine.
"""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from gguf_models import (
    FINGERPRINTS,
    MODELS,
    TOKENIZER_VOCAB,
    TOWERS,
    embedding_model,
    fingerprint,
    gguf_model,
    published_gpt_oss,
    vision_model,
    with_drafter,
    write_sentencepiece,
    write_tekken,
    write_tokenizer,
)
from support import (
    IDS,
    command,
    copied,
    edit_json,
    manifest,
    opened,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
    write_adapter,
)

import quantkiln
from pipeline.entry import Entry
from pipeline.plan import make_plan
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from stages.families.demo import write_byte_tokenizer
from stages.formats.gguf.blocks import packed, row_bytes, unpacked
from stages.formats.gguf.container import gguf_container, open_gguf, type_of
from stages.models.model import model_of
from stages.numerics.block_rounding import BlockRounding
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.lazy_rounding import rounded

ROUNDED = "recipe=gguf", "quant.effort=round"
FLOAT = "recipe=convert", "export=gguf"
WEIGHT = (
    torch.randn(24, 512, generator=torch.Generator().manual_seed(0))
    * torch.logspace(-3, 0, 24)[:, None]
)


def decoded(stored, name):
    return torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[name]))


def types_in(folder):
    return {
        tensor.name: tensor.tensor_type.name
        for tensor in gguf.GGUFReader(folder / "model.gguf").tensors
    }


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_package_decodes_each_block_type_to_our_values(name):
    kind, weight = BLOCK_TYPES[name], WEIGHT.clone()
    weight[0], weight[1, :32], weight[2] = 0, 0.5, weight[2].abs() + 1
    (solved,) = rounded([Entry.of(weight)], BlockRounding(kind, search=True))
    assert torch.equal(decoded(packed(kind, solved.parts).read(), name), solved.read())
    assert relative(solved.read()[3:], weight[3:]) < 1.5 / 2**kind.grid.bits


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_are_read_as_the_package_reads_them(name):
    kind = BLOCK_TYPES[name]
    stored = torch.randint(
        256,
        (64, row_bytes(kind, 256)),
        dtype=torch.uint8,
        generator=torch.Generator().manual_seed(0),
    )
    stored = stored[decoded(stored, name).isfinite().all(1)]
    assert torch.equal(unpacked(kind, Entry.of(stored), "w").read(), decoded(stored, name))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_searched_scales_beat_the_packages_own(name):
    (ours,) = rounded([Entry.of(WEIGHT)], BlockRounding(BLOCK_TYPES[name], search=True))
    theirs = decoded(
        torch.from_numpy(gguf.quantize(WEIGHT.numpy(), gguf.GGMLQuantizationType[name])), name
    )
    assert relative(ours.read(), WEIGHT) < 0.97 * relative(theirs, WEIGHT)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.quick(
    "llama3", "gemma4", "qwen3_5_moe", "deepseek_v3", "gpt_oss", "granite4", "nemotron_h, experts"
)
def test_a_float_file_is_the_one_that_llama_cpp_confirmed_and_reads_back(name):
    source = gguf_model(name)
    file = run(*FLOAT, f"model.path={source}", output="file") / "model.gguf"
    assert fingerprint(file) == pytest.approx(read_json(FINGERPRINTS)[name], abs=0.01)
    back = run("recipe=convert", "export=hf", "model.path=file/model.gguf")
    ids = IDS[:2, :48]
    assert relative(pretrained(back)(ids).logits, pretrained(source)(ids).logits) < 1e-4


def test_a_mix_has_llama_quantizes_types_and_rules_name_others(tiny):
    rules = (
        'quant.rules=[{match:"blk.0.attn_k",type:IQ4_XS},{match:"*layers.1.mlp.up_proj",type:Q2_K}]'
    )
    output = run(*ROUNDED, f"model.path={tiny()}", rules, "quant.exclude=[blk.1.attn_q]")
    expected = {
        "token_embd": "Q4_K", "output": "Q6_K", "blk.0.attn_q": "Q4_K", "blk.0.attn_v": "Q4_K",
        "blk.2.attn_v": "Q6_K",
        "blk.0.ffn_down": "Q5_0", "blk.2.ffn_down": "Q8_0", "blk.0.attn_norm": "F32",
        "blk.0.attn_k": "IQ4_XS",
        "blk.1.ffn_up": "Q2_K", "blk.1.attn_q": "BF16",
    }  # fmt: skip
    found = types_in(output)
    assert {name: found[f"{name}.weight"] for name in expected} == expected
    assert "no multiple of 256" in manifest(output)["warnings"][0]
    succeeds("verify", output, "--against", tiny())
    assert "Q6_K [259, 256]" in succeeds("inspect", output / "model.gguf", "--tensors")


def test_solving_beats_rounding_and_the_file_scores_as_the_run_did(tiny, data, scored):
    model = tiny("granitemoe", num_hidden_layers=1)
    job = (
        "recipe=gguf",
        "quant.type=Q3_K_S",
        f"model.path={model}",
        'quant.rules=[{match:"*up_exps",type:Q4_0}]',
        *scored,
    )
    plain, solved = run(*job, "quant.effort=round", output="round"), run(*job, *data)
    again = run("recipe=evaluate", f"model.path={solved}", *scored, output="again")
    kl = {each: manifest(each)["metrics"]["kl"] for each in (plain, solved, again)}
    assert kl[again] == pytest.approx(kl[solved], rel=1e-3)
    assert kl[solved] < 0.8 * kl[plain]
    assert "output.weight" not in types_in(solved)
    succeeds("verify", solved, "--against", model)
    assert "kB" in succeeds("compare", plain, solved)


@pytest.mark.parametrize(
    ("words", "kind"), [("", "Q4_0"), ("quant.symmetric=false", "Q5_0"), ("quant.bits=8", "Q8_0")]
)
def test_an_integer_solution_is_held_exactly(tiny, words, kind):
    first = run(
        "recipe=gptq", "quant.effort=round", f"model.path={tiny()}", *words.split(), output="first"
    )
    output = run(*FLOAT, f"model.path={first}")
    assert types_in(output)["blk.0.attn_q.weight"] == kind
    before, after = opened(first), opened(output)
    assert all(
        torch.equal(after[name].read().float(), entry.read().float())
        for name, entry in before.items()
    )


@pytest.mark.parametrize(
    ("family", "changes", "words", "message"),
    [
        ("dbrx", {}, "", "export.like=float.gguf"),
        ("llama", {"hidden_act": "gelu"}, "", "hidden_act=silu, and the model has gelu"),
        ("gpt2", {"scale_attn_weights": False}, "", "scale_attn_weights=True"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}},
            "",
            "own beta_fast",
        ),
        ("mistral", {"sliding_window": 16}, "", "sliding_window=None, and the model has 16"),
        ("llama", {}, "kv=fp8", "cannot hold KV scales"),
        ("llama", {}, "parallel.tp=2", "Leave parallel out"),
        ("llama", {}, "export=compressed_tensors", "export=gguf would hold it"),
        ("llama", {}, "quant=fp8_dynamic", "No block type of GGUF holds FP8"),
        ("llama", {}, "quant.rules=[{match:'*ffn_down',type:Q4_K}]", "has 384. Use Q5_0"),
        ("llama", {}, "quant.rules=[{match:'ffn_down',type:Q4_K}]", "matches no matrix"),
    ],
)
def test_what_a_file_cannot_say_is_refused(tiny, data, family, changes, words, message):
    edit_json(copied(tiny(family)) / "config.json", **changes)
    assert message in refusal(*ROUNDED, "model.path=model", *words.split(), *data)


OTHER_THETAS = {
    "full_attention": {"rope_type": "default", "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"head_dim": 32}, "head_dim=16"),
        ("gemma3", {"layer_types": ["sliding_attention"] * 6}, "layer_types="),
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar=32"),
        ("gemma2", {"tie_word_embeddings": False}, "own head"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "see the later ones"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, "no_rope_layers="),
        ("qwen3", {"attention_bias": True}, "attention_bias=False"),
        ("qwen3_next", {"linear_value_head_dim": 32}, "linear_value_head_dim=16"),
        ("qwen3_5_moe", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types="),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=True"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit=7"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor=1"),
        ("olmo3", {"rope_parameters": OTHER_THETAS}, "another rope_theta"),
        (
            "gemma4",
            {"layer_types": ["full_attention", "sliding_attention", *["full_attention"] * 2]},
            "shares the keys",
        ),
        ("granite4", {"mamba_conv_bias": False}, "mamba_conv_bias=True"),
        ("granite4", {"mamba_n_groups": 2}, "mamba_n_groups=1"),
    ],
)
def test_a_value_that_llama_cpp_assumes_otherwise_is_refused(name, changes, message):
    assert message in refusal(*FLOAT, f"model.path={gguf_model(name, **changes)}")


def keys_in(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def rewritten(file, name, **changes):
    entries, metadata = open_gguf(file)
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    container = gguf_container(metadata | changes, entries)
    old = gguf_container(metadata, entries)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(container.header + file.read_bytes()[len(old.header) :])
    return Path(name)


def test_the_context_ends_at_a_useful_window_and_llama_turns_whole_heads():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    model = gguf_model(
        "mistral", sliding_window=4096, max_position_embeddings=32768, rope_parameters=rope
    )
    keys = keys_in(run(*FLOAT, f"model.path={model}") / "model.gguf")
    assert (keys["llama.context_length"], keys["llama.rope.dimension_count"]) == (4096, 32)


def test_a_files_keys_are_obeyed_and_verified():
    model = write_tokenizer(gguf_model("llama3", vocab_size=TOKENIZER_VOCAB), "qwen2")
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    assert fingerprint(
        run(*FLOAT, f"model.path={file}", output="again") / "model.gguf"
    ) == fingerprint(file)
    for key, value in {
        "rope__scaling__attn_factor": 2.0,
        "attention__causal": False,
        "block_count": 20000,
    }.items():
        message = command("inspect", rewritten(file, "bad.gguf", **{f"llama__{key}": value})).err
        assert (
            "more layers" in message
            if key == "block_count"
            else "llama.cpp obeys" in message or "cannot say" in message
        )
    own = keys_in(file)
    others = {
        "eot_token_id": 7,
        "pre": "dbrx",
        "add_bos_token": True,
        "merges": own["tokenizer.ggml.merges"][::-1],
    }
    for key, value in others.items():
        changed = rewritten(file, "bad.gguf", **{f"tokenizer__ggml__{key}": value})
        assert (
            f"The file's {key.replace('eot_token_id', 'stop')}"
            in command("verify", changed, "--against", model).out
        )


def test_a_file_that_is_quantized_again_keeps_its_tokenizer():
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), "qwen2")
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    theirs = rewritten(
        file, "theirs/file.gguf", tokenizer__ggml__eot_token_id=9, tokenizer__chat_template="own"
    )
    write_tokenizer(theirs.parent, "qwen2")
    keys = keys_in(
        run(*ROUNDED, "model.path=theirs", "evaluate.enabled=false", output="again") / "model.gguf"
    )
    assert (keys["tokenizer.ggml.eot_token_id"], keys["tokenizer.chat_template"]) == (9, "own")
    config = read_json(
        run("recipe=fp8", "model.path=theirs", "evaluate.enabled=false", output="fp8")
        / "config.json"
    )
    assert (config["architectures"], config["eos_token_id"]) == (["LlamaForCausalLM"], [2, 9, 3])


def test_an_adapters_template_goes_in(tiny):
    write_adapter(tiny())
    Path("adapter/chat_template.jinja").write_text("the adapter's")
    output = run(*FLOAT, f"model.path={tiny()}", "model.adapter=adapter")
    assert keys_in(output / "model.gguf")["tokenizer.chat_template"] == "the adapter's"


def test_apps_are_told_its_name_licence_sampling_and_pooling():
    model = copied(embedding_model(), "models--org--Kiln-0.1M-Instruct/snapshots/0123abc")
    (model / "README.md").write_text("---\nlicense: mit\nlanguage: [no]\n---\n")
    edit_json(model / "generation_config.json", temperature=0.25, top_k=7, top_p=0.5)
    output = run(*FLOAT, f"model.path={model}")
    general = {
        "name": "Kiln-0.1M-Instruct", "basename": "Kiln", "finetune": "Instruct", "license": "mit",
        "languages": ["no"],
        "base_model.0.organization": "org", "sampling.temp": 0.25, "sampling.top_k": 7,
        "sampling.top_p": 0.5,
    }  # fmt: skip
    keys = keys_in(output / "model.gguf")
    assert {key: keys[f"general.{key}"] for key in general} == general
    assert (keys["qwen3.pooling_type"], keys["tokenizer.ggml.add_eos_token"]) == (3, True)
    assert "PARAMETER temperature 0.25" in (output / "Modelfile").read_text()
    mean = rewritten(output / "model.gguf", "mean.gguf", qwen3__pooling_type=1)
    assert "pooling_type is not the source's" in command("verify", mean, "--against", model).out
    (model / "modules.json").unlink()
    edit_json(
        model / "tokenizer_config.json",
        chat_template="{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }};{% endfor %}",
    )
    keys = keys_in(
        run(*FLOAT, f"model.path={model}", "export.model_name=Phi-3 own", output="chat")
        / "model.gguf"
    )
    assert (keys["general.name"], keys["tokenizer.ggml.add_eos_token"]) == ("Phi 3 own", False)
    assert "TEMPLATE" not in Path("chat/Modelfile").read_text() and keys[
        "tokenizer.ggml.eos_token_ids"
    ] == [2, 3]


def test_tokens_that_the_model_must_not_write_are_named(tiny):
    edit_json(copied(tiny()) / "generation_config.json", suppress_tokens=[5, 7])
    field = gguf.GGUFReader(run(*FLOAT, "model.path=model") / "model.gguf").fields[
        "tokenizer.ggml.suppress_tokens"
    ]
    assert (field.contents(), field.types[-1]) == ([5, 7], gguf.GGUFValueType.INT32)


@pytest.mark.parametrize("value", ["0.25", float("nan")])
def test_a_default_for_sampling_that_is_no_number_is_refused(tiny, value):
    edit_json(copied(tiny()) / "generation_config.json", temperature=value)
    assert "Make that a number" in refusal(*FLOAT, "model.path=model")


def test_sentencepieces_scores_are_kept():
    own = write_sentencepiece(
        model := gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), legacy=True
    )
    keys = keys_in(run(*FLOAT, f"model.path={model}") / "model.gguf")
    scores = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.scores"], strict=True))
    spaces, word = "\u2581\u2581", "\u2581The"
    assert own.piece_to_id(spaces) < own.piece_to_id(word) and scores[spaces] < scores[word]


def test_a_split_file_is_read_whole_or_not_at_all(tiny):
    output = run(*FLOAT, f"model.path={tiny()}", "export.max_shard_gb=0.001")
    files = sorted(output.glob("*.gguf"))
    assert len(files) > 2 and max(each.stat().st_size for each in files) <= 1e6
    succeeds("verify", output, "--against", tiny())
    copies = [Path(shutil.copy(each, ".")) for each in files[:-1]]
    assert f"{files[-1].name} is missing" in command("inspect", copies[0]).err
    assert "of a split model" in command("inspect", copies[0].rename("whole.gguf")).err


def test_columns_that_move_are_solved_in_their_new_blocks(data, scored):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    model = gguf_model("qwen3_5", **sizes)
    job = (
        "recipe=gguf",
        f"model.path={model}",
        "quant.type=Q8_0",
        "quant.rules=[{match:'*ssm_out',type:Q2_K}]",
        *scored,
    )
    plain, solved = run(*job, "quant.effort=round", output="round"), run(*job, *data)
    again = run("recipe=evaluate", f"model.path={solved}", *scored, output="again")
    kl = {each: manifest(each)["metrics"]["kl"] for each in (plain, solved, again)}
    assert kl[again] == pytest.approx(kl[solved], rel=1e-3) and kl[solved] < 0.8 * kl[plain]
    assert types_in(solved)["blk.0.ssm_out.weight"] == "Q2_K"


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4", "qwen3_5_moe"])
@pytest.mark.quick("deepseek_v3")
def test_a_budget_takes_what_can_only_be_rounded(data, name):
    model = with_drafter(gguf_model(name)) if "qwen" in name else gguf_model(name)
    job = (
        "recipe=fit",
        "export=gguf",
        "budget.bits=11",
        "evaluate.enabled=false",
        f"model.path={model}",
        *data,
    )
    output = run(*job)
    assert (
        8 * (output / "model.gguf").stat().st_size
        <= 11 * manifest(output)["checkpoints"]["."]["parameters"]
    )
    succeeds("verify", output, "--against", model)


def test_published_experts_are_not_rounded_again(data):
    folder, model = published_gpt_oss()
    file = (
        run("recipe=gguf", f"model.path={folder}", "evaluate.enabled=false", *data) / "model.gguf"
    )
    (tensor,) = (
        each for each in gguf.GGUFReader(file).tensors if each.name == "blk.1.ffn_up_exps.weight"
    )
    expected = model.model.layers[1].mlp.experts.gate_up_proj[..., 1::2].mT
    assert torch.equal(decoded(torch.tensor(tensor.data), "MXFP4"), expected)
    assert types_in(file.parent)["blk.0.attn_q.weight"] == "Q5_0"


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.quick("gemma3", "qwen3_vl")
def test_a_tower_is_the_one_that_llama_cpp_confirmed(name):
    vision_model(name)
    output = run(*FLOAT, "model.path=model")
    assert fingerprint(output / "mmproj.gguf") == pytest.approx(
        read_json(FINGERPRINTS)[f"{name}, tower"], abs=0.01
    )
    assert "--mmproj" in manifest(output)["commands"][0]


def test_verify_finds_another_setting_or_another_weight(tiny):
    output, other = run(*ROUNDED, f"model.path={tiny()}"), copied(tiny())
    edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    assert "rope.freq_base is not the source's" in command("verify", output, "--against", other).out
    file = Path(shutil.copy(output / "model.gguf", "bare.GGUF"))
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file, "r+").tensors}
    tensors["blk.1.attn_q.weight"][:] = tensors["blk.1.attn_q.weight"][::-1].copy()
    assert (
        "layers.1.self_attn.q_proj.weight is not the source's"
        in command("verify", file, "--against", tiny()).out
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], "cut off before the end of"),
        (lambda data: data[:200], "cut off inside its header"),
        (lambda data: b"PK" + data[2:], "does not begin as"),
        (lambda data: data[:24] + (1 << 60).to_bytes(8, "little") + data[32:], "over the limit"),
        (lambda data: data.replace(b"llama", b"mamba"), "is a 'mamba'"),
    ],
)
def test_a_damaged_file_is_named(tiny, change, message):
    Path("bad.gguf").write_bytes(
        change((run(*FLOAT, f"model.path={tiny()}") / "model.gguf").read_bytes())
    )
    assert message in command("inspect", "bad.gguf").err


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "sentencepiece"])
def test_the_tokenizer_is_carried_over(kind):
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), kind)
    fields = gguf.GGUFReader(run(*FLOAT, f"model.path={model}") / "model.gguf").fields
    keys = {
        name.rpartition(".")[2]: field.contents()
        for name, field in fields.items()
        if "tokenizer" in name
    }
    assert keys["pre"] == {"sentencepiece": "default"}.get(kind, kind)
    assert keys["add_bos_token"] == (kind != "smollm")
    assert [keys[f"{name}_token_id"] for name in ("bos", "eos", "eot")] == [1, 2, 3]
    assert keys["chat_template"] == "{{ messages }}"
    types = dict(zip(keys["tokens"], keys["token_type"], strict=True))
    assert [
        types[token] for token in ("a", "<|end|>", "<think>", f"[PAD{TOKENIZER_VOCAB - 1}]")
    ] == [1, 3, 4, 5]
    assert types.get("\u2581zq\u2581") == (
        1 if kind == "sentencepiece" else None
    )  # so that it prints as spaces


def test_a_way_of_cutting_text_that_llama_cpp_lacks_is_refused():
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), "words")
    assert "cuts text by \\w+, which llama.cpp cannot do" in refusal(*FLOAT, f"model.path={model}")


def test_a_vision_tower_is_left_out_and_does_not_count(shrunk):
    model = copied(shrunk("gemma3"))
    text = read_json(model / "config.json")["text_config"]
    edit_json(model / "config.json", text_config=text | {"query_pre_attn_scalar": text["head_dim"]})
    write_byte_tokenizer(model)
    output = run(*ROUNDED, f"model.path={model}")
    facts, inspected = (
        manifest(output)["checkpoints"]["."],
        json.loads(succeeds("inspect", output, "--json")),
    )
    assert facts["parameters"] == inspected["parameters"]
    assert "vision" not in str(facts["provenance"]["floats"]) and "left out" in str(
        manifest(output)["warnings"]
    )
    assert "the digests of" in succeeds("verify", output / "model.gguf", "--against", model)


@pytest.mark.parametrize("with_its_file", [True, False])
def test_mistrals_tokenizer_cuts_text_as_it_was_trained_to(with_its_file):
    true = write_tekken(model := gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), with_its_file)
    assert (
        keys_in(run(*FLOAT, f"model.path={model}") / "model.gguf")["tokenizer.ggml.pre"] == "tekken"
    )
    text = "camelCaseNames isn't 1905"
    assert model_of(opened(model)).tokenizer()(text).input_ids == true.encode(text).ids


@pytest.mark.parametrize(
    ("name", "unreached"), [("glm4_moe", "blk.2."), ("deepseek_v3", "_b.weight")]
)
def test_what_no_text_reaches_gets_a_type_that_needs_none(name, unreached):
    sizes = (
        {"kv_lora_rank": 256, "qk_nope_head_dim": 256}
        if name == "deepseek_v3"
        else {"head_dim": 64}
    )
    model = gguf_model(name, hidden_size=256, **sizes)
    job = (
        "recipe=gguf",
        "quant.type=IQ2_XS",
        f"model.path={with_drafter(model) if name == 'glm4_moe' else model}",
    )
    files = make_plan(compose(parse(job)).job).session.outputs.tensor_files
    types = {name: type_of(entry) for name, entry in files["model.gguf"].tensors.items()}
    assert "IQ2_XS" in types.values()
    rounded = {kind for name, kind in types.items() if unreached in name and "attn_q_b" not in name}
    assert "Q4_K" in rounded and not any(kind.startswith(("IQ2", "IQ3_XXS")) for kind in rounded)


def test_nemotron_h_has_its_epsilon_under_both_keys():
    keys = keys_in(
        run(*FLOAT, f"model.path={gguf_model('nemotron_h', layer_norm_epsilon=0.25)}")
        / "model.gguf"
    )
    assert [keys[f"nemotron_h.attention.layer_norm_{kind}epsilon"] for kind in ("", "rms_")] == [
        0.25,
        0.25,
    ]


def test_a_fine_tune_has_a_name_of_its_own_and_its_base_as_its_base(tiny):
    write_adapter(tiny())
    base, adapter = (
        copied(tiny(), "models--org--Base/snapshots/0123abc"),
        Path("adapter").rename("poet"),
    )
    keys = keys_in(run(*FLOAT, f"model.path={base}", f"model.adapter={adapter}") / "model.gguf")
    assert (keys["general.name"], keys["general.base_model.0.name"]) == ("Base-poet", "Base")
    named = run(
        *FLOAT,
        f"model.path={base}",
        f"model.adapter={adapter}",
        "export.model_name=Mine",
        output="named",
    )
    succeeds("package", run(*FLOAT, f"model.path={named}", output="again"), "package")
    assert keys_in(next(Path("package").glob("*.gguf")))["general.name"] == "Mine"


def test_a_file_is_split_by_default_where_the_hub_advises_it():
    sizes = {
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_hidden_layers": 40,
        "num_attention_heads": 128,
    }
    transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained("model")
    files = quantkiln.plan("convert", {"export": "gguf", "model.path": "model"}).files
    assert len(files) == 2 and 190e9 < max(file["bytes"] for file in files.values()) <= 200e9


def test_equal_mscales_are_written_as_llama_cpp_takes_them():
    """It takes the first as 1, and divides by the file's."""
    model = gguf_model("ministral3")
    rope = read_json(model / "config.json")["rope_parameters"]
    edit_json(model / "config.json", rope_parameters=rope | {"mscale": 0.7, "mscale_all_dim": 0.7})
    keys = keys_in(run(*FLOAT, "model.path=model") / "model.gguf")
    assert keys["mistral3.rope.scaling.yarn_log_multiplier"] == 1
