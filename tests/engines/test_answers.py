"""`quantkiln ask` in real engines, and the KV cache that llama-server makes."""

import json
import re
from pathlib import Path

import pytest
from gguf_models import TOKENIZER_VOCAB, gguf_model, write_tokenizer
from real_engines import installed
from support import ROOT, edit_json, manifest, run, succeeds

from stages.engines.chat_servers import Serving, starter_for

pytestmark = pytest.mark.engine
INSTRUCT = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    "engine", ["llama_cpp", "ollama", "mlx", pytest.param("vllm", marks=pytest.mark.slow)]
)
def test_each_engine_gives_the_greedy_answer_that_transformers_does(engine):
    import transformers

    model = write_tokenizer(
        gguf_model("qwen3", vocab_size=TOKENIZER_VOCAB, rope_parameters=None), "qwen2"
    )
    edit_json(model / "tokenizer_config.json", chat_template=TEMPLATE)
    generate = transformers.pipeline("text-generation", str(model), dtype="float32", device="cpu")
    expected = {}
    for question in (
        "The kiln",
        "Is it hot",
        "A pot",
        "Clay",
        "When",
        "Why not",
        "Fire",
        "One more",
        "So",
        "Go",
    ):
        chats = generate([{"role": "user", "content": question}], max_new_tokens=1, do_sample=False)
        text = chats[0]["generated_text"][-1]["content"].strip()
        if text.isascii() and text.isprintable() and text:  # engines differ on half a character
            expected[question] = text
    Path("own.txt").write_text("\n".join(expected))
    export = {"mlx": "mlx", "vllm": "hf"}.get(engine, "gguf")
    job = (
        ["recipe=mlx", "quant.bits=8", "quant.effort=round"]
        if engine == "mlx"
        else ["recipe=convert"]
    )
    output = run(*job, f"export={export}", "model.path=model")
    flags = (
        ["--engine-flags=--gpu-memory-utilization 0.1 --dtype float32"] if engine == "vllm" else []
    )
    asking = (
        "--engine",
        engine,
        "--engine-path",
        installed(engine),
        *flags,
        "--questions",
        "own.txt",
    )
    (result,) = json.loads(succeeds("ask", output, *asking, "--max-tokens", 1, "--json"))
    assert len(set(expected.values())) > 1
    assert {answer["question"]: answer["text"] for answer in result["answers"]} == expected
    assert result["ended"] == 0


@pytest.mark.slow
def test_a_broken_file_and_one_without_its_stop_token_show():
    import gguf

    good = run("recipe=convert", "export=gguf", INSTRUCT) / "model.gguf"
    content = good.read_bytes()
    # llama.cpp knows the usual stop tokens by their text too.
    Path("endless.gguf").write_bytes(content.replace(b"<|im_end|>", b"<|im_fin|>"))
    fields = gguf.GGUFReader("endless.gguf", "r+").fields
    fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = 16
    fields["tokenizer.ggml.padding_token_id"].parts[-1][0] = 16
    Path("broken.gguf").write_bytes(content)
    for tensor in gguf.GGUFReader("broken.gguf", "r+").tensors:
        if re.match(r"blk\.1\d\.attn_q", tensor.name):
            tensor.data[:] = tensor.data[::-1].copy()
    rows = (ROOT / "quantkiln/asking/questions.jsonl").read_text().splitlines()
    Path("facts.jsonl").write_text("\n".join(row for row in rows if '"facts"' in row))
    asking = (
        "--engine-path",
        installed("llama_cpp"),
        "--questions",
        "facts.jsonl",
        "--max-tokens",
        96,
        "--json",
    )
    good, broken, endless = json.loads(
        succeeds("ask", good, "broken.gguf", "endless.gguf", *asking)
    )
    print([(each["ended"], each["looped"], each["right"]) for each in (good, broken, endless)])
    assert broken["intervals"]["right"][1] < good["intervals"]["right"][0]
    assert endless["intervals"]["ended"][1] < good["intervals"]["ended"][0]


@pytest.mark.parametrize(
    "family", ["llama3", "gemma3", "mistral", "deepseek_v3", "gpt_oss", "gemma4"]
)
@pytest.mark.in_ci("llama3", "gemma3")
def test_a_file_and_the_cache_that_llama_server_makes_fit_the_budget(family, data):
    sizes = {"vocab_size": TOKENIZER_VOCAB, "max_position_embeddings": 8192}
    sizes |= {"vocab_size_per_layer_input": TOKENIZER_VOCAB} if family == "gemma4" else {}
    write_tokenizer(gguf_model(family, **sizes), "gemma" if "gemma" in family else "qwen2")
    job = (
        "recipe=fit",
        "export=gguf",
        "model.path=model",
        "quant.effort=round",
        "evaluate.enabled=false",
        *data,
    )
    floats = (
        run("recipe=convert", "export=gguf", "model.path=model", output="floats") / "model.gguf"
    )
    context = 5000
    serving = Serving(
        floats.absolute(), 1, 1, 1, ["--parallel", "-1", "--ctx-size", str(context), "-v"], {}, ""
    )
    with starter_for("llama_cpp", installed("llama_cpp"), 120)(serving) as server:
        reported = re.findall(
            r"llama_kv_cache: size = +([\d.]+) MiB \( *(\d+) cells", server.log.read_text()
        )
    cache = sum(float(mebibytes) for mebibytes, _ in set(reported)) * 2**20
    assert len(set(reported)) == (2 if family in ("gemma3", "gpt_oss", "gemma4") else 1)
    room = floats.stat().st_size / 5
    output = run(*job, f"budget.gb={(cache + room) / 1e9}", f"budget.context={context}")
    rounding = 0.01 * 2**20  # of the figures in the log
    assert 0.9 * room < (output / "model.gguf").stat().st_size <= room + rounding
    assert f"--ctx-size {context}" in manifest(output)["commands"][0]
