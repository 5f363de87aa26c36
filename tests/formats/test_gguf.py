"""GGUF files, read by the gguf package and by ourselves. tests/engines/test_llama_cpp.py has the real engine."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from gguf_models import MODELS, TOKENIZER_VOCAB, gguf_model, write_tokenizer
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
)

from pipeline.entry import Entry
from stages.formats.gguf.blocks import packed, row_bytes, unpacked
from stages.models.demo import write_byte_tokenizer
from stages.numerics.block_types import BLOCK_TYPES, BlockRounding
from stages.numerics.lazy_rounding import rounded

ROUNDED = "recipe=gguf", "quant.effort=round"
FLOAT = "recipe=convert", "export=gguf"
WEIGHT = torch.randn(24, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 0, 24)[:, None]


def decoded(stored, name):
    return torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[name]))


def types_in(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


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
        256, (64, row_bytes(kind, 256)), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    stored = stored[decoded(stored, name).isfinite().all(1)]
    assert torch.equal(unpacked(kind, Entry.of(stored), "w").read(), decoded(stored, name))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_searched_scales_beat_the_packages_own(name):
    (ours,) = rounded([Entry.of(WEIGHT)], BlockRounding(BLOCK_TYPES[name], search=True))
    theirs = decoded(torch.from_numpy(gguf.quantize(WEIGHT.numpy(), gguf.GGMLQuantizationType[name])), name)
    assert relative(ours.read(), WEIGHT) < 0.97 * relative(theirs, WEIGHT)


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_reads_back_as_the_model_that_transformers_runs(name):
    source = gguf_model(name)
    run(*FLOAT, f"model.path={source}", output="file")
    back = run("recipe=convert", "export=hf", "model.path=file/model.gguf")
    ids = IDS[:2, :48]
    assert relative(pretrained(back)(ids).logits, pretrained(source)(ids).logits) < 1e-4


def test_a_mix_has_llama_quantizes_types_and_rules_name_others(tiny):
    rules = 'quant.rules=[{match:"blk.0.attn_k",type:IQ4_XS},{match:"*layers.1.mlp.up_proj",type:Q2_K}]'
    output = run(*ROUNDED, f"model.path={tiny()}", rules, "quant.exclude=[blk.1.attn_q]")
    expected = {
        "token_embd": "Q4_K", "output": "Q6_K", "blk.0.attn_q": "Q4_K", "blk.0.attn_v": "Q4_K", "blk.2.attn_v": "Q6_K",
        "blk.0.ffn_down": "Q5_0", "blk.2.ffn_down": "Q8_0", "blk.0.attn_norm": "F32", "blk.0.attn_k": "IQ4_XS",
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


@pytest.mark.parametrize(("words", "kind"), [("", "Q4_0"), ("quant.symmetric=false", "Q5_0"), ("quant.bits=8", "Q8_0")])
def test_an_integer_solution_is_held_exactly(tiny, words, kind):
    first = run("recipe=gptq", "quant.effort=round", f"model.path={tiny()}", *words.split(), output="first")
    output = run(*FLOAT, f"model.path={first}")
    assert types_in(output)["blk.0.attn_q.weight"] == kind
    before, after = opened(first), opened(output)
    assert all(torch.equal(after[name].read().float(), entry.read().float()) for name, entry in before.items())


@pytest.mark.parametrize(
    ("family", "changes", "words", "message"),
    [
        ("dbrx", {}, "", "cannot write a dbrx as GGUF"),
        ("llama", {"hidden_act": "gelu"}, "", "hidden_act=silu, and this model has gelu"),
        ("gpt2", {"scale_attn_weights": False}, "", "scale_attn_weights=True"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, "", "own beta_fast"),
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


def test_a_sliding_window_is_warned_of(tiny):
    edit_json(copied(tiny("mistral")) / "config.json", sliding_window=64)
    assert "Past 64 tokens" in succeeds("plan", *FLOAT, "model.path=model")


def test_verify_finds_another_setting_or_another_weight(tiny):
    output, other = run(*ROUNDED, f"model.path={tiny()}"), copied(tiny())
    edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    assert "rope.freq_base is not the source's" in command("verify", output, "--against", other).out
    file = Path(shutil.copy(output / "model.gguf", "bare.GGUF"))
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file, "r+").tensors}
    tensors["blk.1.attn_q.weight"][:] = tensors["blk.1.attn_q.weight"][::-1].copy()
    assert "layers.1.self_attn.q_proj.weight is not the source's" in command("verify", file, "--against", tiny()).out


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
    Path("bad.gguf").write_bytes(change((run(*FLOAT, f"model.path={tiny()}") / "model.gguf").read_bytes()))
    assert message in command("inspect", "bad.gguf").err


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "sentencepiece"])
def test_the_tokenizer_is_carried_over(kind):
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), kind)
    fields = gguf.GGUFReader(run(*FLOAT, f"model.path={model}") / "model.gguf").fields
    keys = {name.rpartition(".")[2]: field.contents() for name, field in fields.items() if "tokenizer" in name}
    assert keys["pre"] == {"sentencepiece": "default"}.get(kind, kind)
    assert keys["add_bos_token"] == (kind != "smollm")
    assert [keys[f"{name}_token_id"] for name in ("bos", "eos", "eot")] == [1, 2, 3]
    assert keys["chat_template"] == "{{ messages }}"
    types = dict(zip(keys["tokens"], keys["token_type"], strict=True))
    assert [types[token] for token in ("a", "<|end|>", "<think>", f"[PAD{TOKENIZER_VOCAB - 1}]")] == [1, 3, 4, 5]
    assert types.get("\u2581zq\u2581") == (1 if kind == "sentencepiece" else None)  # so that it prints as spaces


def test_a_way_of_cutting_text_that_llama_cpp_lacks_is_refused():
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), "words")
    assert "cuts text by \\w+, which llama.cpp cannot do" in refusal(*FLOAT, f"model.path={model}")


def test_a_vision_tower_is_left_out_and_does_not_count(shrunk):
    model = copied(shrunk("gemma3"))
    text = read_json(model / "config.json")["text_config"]
    edit_json(model / "config.json", text_config=text | {"query_pre_attn_scalar": text["head_dim"]})
    write_byte_tokenizer(model)
    output = run(*ROUNDED, f"model.path={model}")
    facts, inspected = manifest(output)["checkpoints"]["."], json.loads(succeeds("inspect", output, "--json"))
    assert facts["parameters"] == inspected["parameters"]
    assert "vision" not in str(facts["provenance"]["floats"]) and "leaves out" in str(manifest(output)["warnings"])
    assert "the digests of" in succeeds("verify", output / "model.gguf", "--against", model)
