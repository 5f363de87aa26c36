"""GGUF files in the real llama.cpp."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import gguf
import numpy
import pytest
import torch
import transformers
from gguf_models import (
    FINGERPRINTS,
    KIMI_ROPE,
    MODELS,
    TOKENIZER_VOCAB,
    TOKENIZERS,
    TOWERS,
    embedding_model,
    ending_its_texts,
    fingerprint,
    gguf_model,
    picture,
    published_gpt_oss,
    seeing,
    seen_by,
    vision_model,
    with_drafter,
    write_kimi_tokenizer,
    write_sentencepiece,
    write_tekken,
    write_tokenizer,
)
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from real_engines import installed
from support import command, edit_json, opened, pretrained, read_json, relative, run, succeeds
from tokenizers import Tokenizer

from stages.data.shipped import some_prose
from stages.engines.llama_cpp_programs import AWKWARD_TEXT, LlamaCpp
from stages.formats.gguf.layout import matrices_of
from stages.formats.gguf.mixes import Mix, fitting, types_in_mix

pytestmark = pytest.mark.engine
FLOAT = "recipe=convert", "export=gguf"
ROTATED = "recipe=rotate", "rotate.what=stream", "export=gguf"
SOLVED = "recipe=gguf", "quant.type=Q8_0", "quant.without=[thrift]"
LOW_MIXES = [mix for mix in get_args(Mix) if mix.startswith(("IQ2", "IQ3"))]
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def engine():
    return LlamaCpp.at(installed("llama_cpp"), 600)


def in_engine(engine):
    return "--engine", "llama_cpp", "--engine-path", engine.folder


def call(engine, program, *words):
    arguments = [engine.folder / program, *map(str, words)]
    return subprocess.run(
        arguments, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL
    ).stdout


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def confirm(name, file):
    if os.getenv("UPDATE_FINGERPRINTS"):
        FINGERPRINTS.write_text(
            json.dumps(read_json(FINGERPRINTS) | {name: fingerprint(file)}).replace("],", "],\n")
        )
    assert fingerprint(file) == pytest.approx(read_json(FINGERPRINTS)[name], abs=0.01)


def gaps(engine, file, model):
    """Between llama.cpp's log-probabilities and transformers', sorted, in units of the spread of
    the logits.
    """
    answer = engine.answer(file, 96, 20)
    for module in (reference := pretrained(model) if isinstance(model, Path) else model).modules():
        if "GELU" in type(module).__name__:  # which llama.cpp looks up in a table of float16
            module.forward = lambda values, exact=module.forward: (
                exact(values.half().float()).half().float()
            )
    expected = (
        reference(torch.tensor([answer["tokens"]])).logits[0, answer["first"] :].log_softmax(-1)
    )
    found = [
        abs(value - expected[at, token])
        for at, row in enumerate(answer["rows"])
        for token, value in row
    ]
    assert len(found) == 47 * 20
    return torch.stack(found).sort().values / expected.std(-1).mean()


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_gives_transformers_log_probabilities(engine, name):
    model = gguf_model(name)
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    found = gaps(engine, file, model)
    assert found.max() < 0.01 and found.median() < 0.001
    confirm(name, file)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.in_ci(
    "llama3",
    "mixtral",
    "gpt2",
    "phi3",
    "gemma4",
    "qwen3_next",
    "qwen3_5",
    "deepseek_v3",
    "gpt_oss",
    "granite4",
    "nemotron_h, latent",
)
def test_a_solved_file_runs_as_we_run_it(engine, data, name):
    # That model's router has a near tie on an early token, which any rounding may tip. So all its
    # experts are used.
    model = gguf_model(name, **{"top_k_experts": 4} if name == "gemma4, experts" else {})
    output = run(*SOLVED, "evaluate.enabled=false", f"model.path={model}", *data)
    succeeds("verify", output, "--against", model, *in_engine(engine))
    assert gaps(engine, output / "model.gguf", model).square().mean().sqrt() < 0.1


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_each_iq_mix_has_llama_quantizes_types(engine, tiny, family):
    model = tiny(
        family, num_hidden_layers=8, **{"num_local_experts": 8} if family == "mixtral" else {}
    )
    floats, store = run(*FLOAT, f"model.path={model}") / "model.gguf", opened(model)
    for mix in LOW_MIXES:
        log = subprocess.run(
            [engine.folder / "llama-quantize", "--dry-run", floats, mix],
            capture_output=True,
            text=True,
        )
        theirs = dict(
            re.findall(
                r"\] +(\S+) +- .*-> .*\((\w+)\)",
                re.sub(r"(?m)^(warning|.*falling back).*\n", "", log.stderr),
            )
        )
        ours = types_in_mix(mix, store, has_data=False)
        assert {
            each.name: fitting(kind, each.shape[-1]).name.lower() for each, kind in ours.items()
        } == {name: kind.lower() for name, kind in theirs.items()}, mix


@pytest.mark.parametrize("mix", LOW_MIXES)
def test_each_iq_mix_runs_as_we_run_it(engine, tiny, data, mix):
    model = tiny(num_hidden_layers=1, intermediate_size=256)
    output = run(
        "recipe=gguf", f"quant.type={mix}", "evaluate.enabled=false", f"model.path={model}", *data
    )
    succeeds("verify", output, "--against", model, *in_engine(engine))
    if mix == "IQ3_S":
        call(
            engine,
            "llama-quantize",
            run(*FLOAT, f"model.path={model}", output="floats") / "model.gguf",
            "theirs.gguf",
            mix,
            1,
        )
        succeeds("verify", "theirs.gguf", "--against", model, *in_engine(engine))


@pytest.mark.parametrize("mix", [mix for mix in get_args(Mix) if mix not in LOW_MIXES])
@pytest.mark.parametrize(
    ("family", "experts"), [("llama", {}), ("gpt2", {}), ("mixtral", {"num_local_experts": 8})]
)
@pytest.mark.slow
def test_each_mix_has_llama_quantizes_types_and_we_read_its_file(
    engine, tiny, mix, family, experts
):
    model = tiny(family, num_hidden_layers=2 if experts else 16, **experts)
    floats = run(*FLOAT, f"model.path={model}", output="floats") / "model.gguf"
    call(engine, "llama-quantize", floats, "theirs.gguf", mix, 1)
    ours = (
        run("recipe=gguf", "quant.effort=round", f"quant.type={mix}", f"model.path={model}")
        / "model.gguf"
    )
    assert types_in(ours) == types_in("theirs.gguf")
    if family == "llama":
        succeeds("verify", "theirs.gguf", "--against", model)
        succeeds("verify", ours, "--against", model, *in_engine(engine))


@pytest.mark.parametrize("name", [name for name in MODELS if "," not in name][11:])
@pytest.mark.in_ci("deepseek_v3", "gemma4", "gpt_oss", "granite4", "nemotron_h", "qwen3_5_moe")
def test_each_family_has_llama_quantizes_types_and_we_read_its_file(engine, name):
    model = gguf_model(name, hidden_size=256, **{"mamba_d_head": 128} if name == "granite4" else {})
    call(
        engine,
        "llama-quantize",
        run(*FLOAT, f"model.path={model}") / "model.gguf",
        "theirs.gguf",
        "Q4_K_M",
        1,
    )
    job = "recipe=gguf", "quant.effort=round", "evaluate.enabled=false", f"model.path={model}"
    ours, theirs = types_in(run(*job, output="ours") / "model.gguf"), types_in("theirs.gguf")
    assert ours.keys() == theirs.keys()
    other = {
        key
        for key in ours
        if ours[key] != theirs[key] and (ours[key], theirs[key]) != ("F32", "F16")
    }
    assert not other or (name == "qwen3_next" and all("attn_gate" in key for key in other))
    succeeds("verify", "theirs.gguf", "--against", model)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_a_layer_that_drafts_goes_in(engine, data, name):
    model = with_drafter(gguf_model(name))
    output = run(*SOLVED, "evaluate.enabled=false", f"model.path={model}", *data)
    assert types_in(output / "model.gguf")["blk.2.nextn.eh_proj.weight"] == "Q8_0"
    succeeds("verify", output, "--against", model, *in_engine(engine))


def test_gpt_osss_published_experts_are_carried_over(engine, data):
    folder, model = published_gpt_oss()
    assert (
        gaps(
            engine, run(*FLOAT, f"model.path={folder}", output="same") / "model.gguf", model
        ).median()
        < 0.02
    )
    output = run("recipe=gguf", f"model.path={folder}", *data)
    succeeds("verify", output, "--against", folder, *in_engine(engine))


def test_a_split_file_loads_and_we_read_llama_cpps_own(engine):
    model = gguf_model("mixtral")
    output = run(*FLOAT, f"model.path={model}", "export.max_shard_gb=0.0003")
    files = sorted(output.glob("*.gguf"))
    assert len(files) > 2
    assert gaps(engine, files[0], model).max() < 0.01
    call(engine, "llama-gguf-split", "--merge", files[0], "whole.gguf")
    call(engine, "llama-gguf-split", "--split-max-tensors", 9, "whole.gguf", "theirs")
    succeeds("verify", sorted(Path().glob("theirs-*"))[1], "--against", model)


def seen_in(engine, output, pixels):
    """The embeddings that llama.cpp gives the language model for a picture."""
    numpy.save("pixels.npy", pixels.numpy())
    files = output / "model.gguf", output / "mmproj.gguf"
    script = Path(__file__).with_name("picture_embeddings.py")
    subprocess.run(
        [sys.executable, script, engine.folder.parent / "lib", *files, "pixels.npy", "seen.npy"],
        check=True,
    )
    return torch.tensor(numpy.load("seen.npy"))


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5, tied", "qwen3_5_moe"])
def test_a_rotated_stream_gives_the_sources_log_probabilities(engine, name, drafts):
    model = with_drafter(gguf_model(name)) if drafts else gguf_model(name)
    output = run(*ROTATED, f"model.path={model}")
    assert ("blk.2.nextn.eh_proj.weight" in types_in(output / "model.gguf")) == drafts
    found = gaps(engine, output / "model.gguf", model)
    assert found.max() < 0.01 and found.median() < 0.001
    succeeds("verify", output, "--against", model, *in_engine(engine))


def test_a_tower_follows_the_rotated_stream(engine):
    source, pixels = vision_model("qwen3_5"), picture(64)
    output = run(*ROTATED, "model.path=model")
    assert gaps(engine, output / "model.gguf", source).max() < 0.01
    rotated = seeing(
        run("recipe=rotate", "rotate.what=stream", "model.path=model", output="folder")
    )
    own = rotated(inputs_embeds=seen_in(engine, output, pixels)[None]).logits
    assert relative(own, source(inputs_embeds=seen_by(source, pixels)[None]).logits) < 0.01


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_sees_what_transformers_does(engine, name):
    model, pixels = vision_model(name), picture(64)
    output = run(*FLOAT, "model.path=model")
    files = output / "model.gguf", output / "mmproj.gguf"
    assert relative(seen_in(engine, output, pixels), seen_by(model, pixels)) < 0.01
    assert gaps(engine, files[0], model).max() < 0.01
    succeeds("verify", output, "--against", "model", *in_engine(engine))
    confirm(f"{name}, tower", files[1])


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "mistral3", "qwen3_vl"])
def test_a_tower_in_q8_0_sees_nearly_the_same(engine, name):
    model, pixels = vision_model(name), picture(64)
    output = run(*FLOAT, "export.vision=Q8_0", "model.path=model")
    assert "Q8_0" in types_in(output / "mmproj.gguf").values()
    assert relative(seen_in(engine, output, pixels), seen_by(model, pixels)) < 0.03
    succeeds("verify", output, "--against", "model")


@pytest.mark.slow
def test_smolvlm_describes_a_picture_as_it_does_in_transformers(engine):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), "red")
    image.save("picture.png")
    folder = Path(shutil.copytree(snapshot_download(SEEING, ignore_patterns=["onnx/*"]), "model"))
    edit_json(
        folder / "preprocessor_config.json", size={"longest_edge": 512}
    )  # one tile, and not seventeen
    output = run(
        "recipe=gguf",
        "quant.type=Q8_0",
        "quant.effort=round",
        "evaluate.enabled=false",
        "model.path=model",
    )
    question, processor = (
        "Describe this picture.",
        transformers.AutoProcessor.from_pretrained(folder),
    )
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[image],
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = processor.decode(
        model.generate(**inputs, max_new_tokens=24)[0, inputs.input_ids.shape[1] :],
        skip_special_tokens=True,
    )
    files = (
        "-m",
        output / "model.gguf",
        "--mmproj",
        output / "mmproj.gguf",
        "--image",
        "picture.png",
    )
    answer = call(engine, "llama-mtmd-cli", *files, "-p", question, "--temp", 0, "--predict", 24)
    assert answer.split()[:6] == expected.split()[:6]
    assert all(word in text for word in ("red", "circ") for text in (answer, expected))


def test_an_embedding_model_gives_transformers_vector(engine):
    model = embedding_model()
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    (found,) = json.loads(
        call(
            engine,
            "llama-embedding",
            "-m",
            file,
            "-p",
            "a hot kiln",
            "--embd-output-format",
            "array",
        )
    )
    ids = transformers.AutoTokenizer.from_pretrained(model)(
        "a hot kiln", return_tensors="pt"
    ).input_ids
    expected = pretrained(model).model(ids).last_hidden_state[0, -1]
    assert relative(torch.tensor(found), expected / expected.norm()) < 0.01


def test_a_chat_model_that_adds_its_end_token_runs_and_samples_as_it_asks(engine):
    model = ending_its_texts(
        write_tokenizer(gguf_model("qwen3", vocab_size=TOKENIZER_VOCAB), "qwen2")
    )
    edit_json(model / "generation_config.json", temperature=0.25, top_k=7, top_p=0.5)
    output = run(*FLOAT, f"model.path={model}")
    command = [
        engine.folder / "llama-completion",
        "-m",
        output / "model.gguf",
        "-p",
        "a",
        "-n",
        "2",
        "-no-cnv",
        "-v",
    ]
    log = subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stderr
    assert b"top_k = 7, top_p = 0.500" in log and b"temp = 0.250" in log
    succeeds("verify", output, *in_engine(engine))


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_model_gives_its_own_ids(engine, legacy):
    model = gguf_model("mistral", vocab_size=TOKENIZER_VOCAB)
    own, text = write_sentencepiece(model, legacy=legacy), f"It is hot.  The kiln    {AWKWARD_TEXT}"
    assert engine.token_ids(run(*FLOAT, f"model.path={model}") / "model.gguf", text) == own.encode(
        text, add_bos=True
    )


def test_kimis_and_gemma_4s_tokenizers_give_their_ids(engine):
    text = some_prose() + AWKWARD_TEXT
    encode = write_kimi_tokenizer(kimi := gguf_model("deepseek_v3", vocab_size=TOKENIZER_VOCAB))
    edit_json(kimi / "config.json", model_type="kimi_k2")
    assert engine.token_ids(run(*FLOAT, f"model.path={kimi}") / "model.gguf", text) == encode(text)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), TOKENIZER_VOCAB)
    gemma = write_tokenizer(gguf_model("gemma4", "gemma", **sizes), "gemma")
    file = run(*FLOAT, f"model.path={gemma}", output="second") / "model.gguf"
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.model"].contents() == "gemma4"
    assert (
        engine.token_ids(file, text) == Tokenizer.from_file("gemma/tokenizer.json").encode(text).ids
    )


def test_verify_gives_llama_cpp_the_flags_that_the_file_needs(engine):
    output = run(*FLOAT, f"model.path={gguf_model('deepseek_v3', rope_parameters=KIMI_ROPE)}")
    assert gaps(engine, output / "model.gguf", Path("model")).max() > 0.01
    succeeds("verify", output, *in_engine(engine))


def test_a_tekken_tokenizer_with_the_wrong_pattern_gives_the_ids_that_it_was_trained_on(engine):
    true = write_tekken(model := gguf_model("mistral", vocab_size=TOKENIZER_VOCAB))
    text = some_prose() + "camelCaseNames isn't 1905"
    assert Tokenizer.from_file("model/tokenizer.json").encode(text).ids != true.encode(text).ids
    assert (
        engine.token_ids(run(*FLOAT, f"model.path={model}") / "model.gguf", text)
        == true.encode(text).ids
    )


def test_verify_sees_a_file_that_llama_cpp_computes_or_cuts_otherwise(engine, monkeypatch):
    model = write_tokenizer(gguf_model("granite", vocab_size=TOKENIZER_VOCAB), "qwen2")
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    Path("bad.gguf").write_bytes(file.read_bytes().replace(b"qwen2", b"gpt-2"))
    assert (
        "gives other token ids"
        in command("verify", "bad.gguf", "--against", model, *in_engine(engine)).out
    )
    monkeypatch.setattr("stages.families.llama.paired", lambda config: {})
    assert "Problem: The log-probabilities" in command("verify", file, *in_engine(engine)).out


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer_gives_transformers_ids(engine, kind):
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), kind)
    file, text = (
        run(*FLOAT, f"model.path={model}") / "model.gguf",
        f"{some_prose()}<|end|>a <think> b{AWKWARD_TEXT}</s>",
    )
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(model)(text).input_ids
    assert engine.token_ids(file, text) == expected


@pytest.mark.parametrize(
    "name", [INSTRUCT, "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
@pytest.mark.slow
def test_real_tokenizers_give_transformers_ids(engine, name):
    folder = snapshot_download(
        name, allow_patterns=["config.json", "tokenizer*", "vocab.json", "merges.txt"]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = gguf_model("granite", vocab_size=len(tokenizer))
    for path in Path(folder).glob("tokenizer*"):
        (model / path.name).write_bytes(path.read_bytes())
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    text = some_prose() + AWKWARD_TEXT + " ".join(tokenizer.all_special_tokens)
    assert (
        engine.token_ids(file, text)
        == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    )
    # transformers leaves out SmolLM2's cut before digits, which shows after two spaces and in other
    # scripts.
    text = text.replace("  1", " 1").replace(" \u0661", "\u0661")
    assert engine.token_ids(file, text) == tokenizer(text).input_ids


@pytest.mark.slow
def test_an_instruct_model_answers_a_chat_and_stops(engine):
    output = run("recipe=gguf", "quant.effort=round", f"model.path={INSTRUCT}")
    chat = "--jinja", "--single-turn", "--conversation", "--special", "--temp", 0, "--predict", 200
    answer = call(
        engine,
        "llama-completion",
        "-m",
        output / "model.gguf",
        *chat,
        "-p",
        "What is the capital of France?",
    )
    assert "Paris" in answer
    assert answer.rpartition("assistant")[2].count("<|im_end|>") == 1


@pytest.mark.parametrize(
    "name", ["llama3", "mixtral", "gpt2", "qwen3_5_moe", "deepseek_v3", "gpt_oss", "nemotron_h"]
)
def test_our_imatrix_is_llama_imatrixs_and_llama_quantize_takes_it(engine, name):
    model = gguf_model(name)
    Path("text.txt").write_text(re.sub(r"[^ -~]", " ", some_prose()))
    floats = run(*FLOAT, f"model.path={model}", output="floats") / "model.gguf"
    reading = (
        "-f",
        "text.txt",
        "-c",
        64,
        "-b",
        64,
        "--chunks",
        4,
        "-t",
        1,
        "--no-ppl",
        "--process-output",
    )
    call(engine, "llama-imatrix", "-m", floats, *reading, "-o", "theirs.gguf")
    text = (
        "data.path=text.txt",
        "data.samples=4",
        "data.seq_len=64",
        "data.shuffle=false",
        "evaluate.enabled=false",
    )
    file = (
        run(
            "recipe=gguf", "quant.effort=round", "export.imatrix=true", f"model.path={model}", *text
        )
        / "imatrix.gguf"
    )
    ours, theirs = (
        {each.name: each.data for each in gguf.GGUFReader(path).tensors}
        for path in (file, "theirs.gguf")
    )
    matrices = {each.name for each in matrices_of(opened(model))}
    # A latent attention's halves are multiplied with what transformers never computes.
    wanted = {
        key
        for key in theirs
        if key.rpartition(".")[0] in matrices and not re.search(r"attn_[kv]_b", key)
    }
    assert wanted and wanted <= ours.keys()
    for key in wanted:
        assert ours[key].squeeze().shape == theirs[key].squeeze().shape, key
        assert relative(torch.tensor(ours[key]), torch.tensor(theirs[key])) < 0.05, key
    call(engine, "llama-quantize", "--imatrix", file, floats, "with.gguf", "Q4_0", 1)
    assert (
        gguf.GGUFReader("with.gguf").fields["quantize.imatrix.entries_count"].contents()
        == len(ours) // 2
    )
    run("recipe=gguf", f"model.path={model}", "quant.imatrix=theirs.gguf", output="rounded")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_like_gives_llama_quantizes_types_from_its_file_and_from_its_list(engine, tiny, family):
    model = tiny(family, intermediate_size=256)
    floats = run(*FLOAT, f"model.path={model}", output="floats") / "model.gguf"
    Path("types.txt").write_text("blk\\.1\\.ffn_(up|gate)=q5_1\nffn_up=iq4_xs attn_k=f16\n")
    call(
        engine,
        "llama-quantize",
        "--tensor-type-file",
        "types.txt",
        floats,
        "theirs.gguf",
        "Q3_K_M",
        1,
    )
    job = "recipe=gguf", "quant.effort=round", f"model.path={model}"
    from_file = run(*job, "quant.like=theirs.gguf", output="file") / "model.gguf"
    from_list = run(*job, "quant.like=types.txt", "quant.type=Q3_K_M", output="list") / "model.gguf"
    assert types_in(from_file) == types_in(from_list) == types_in("theirs.gguf")
    assert {"Q5_1", "IQ4_XS", "F16"} <= set(types_in(from_file).values())
    succeeds("verify", from_file, "--against", model, *in_engine(engine))
