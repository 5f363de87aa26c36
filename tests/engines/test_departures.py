"""What a run and a card say of files that an engine loads, and computes something else from, or
only with a flag.
"""

import json
from pathlib import Path

import pytest
from gguf_models import (
    KIMI_ROPE,
    LONG_ROPE,
    MODELS,
    TOKENIZER_VOCAB,
    TOWERS,
    UNTRUNCATED_ROPE,
    gguf_model,
    vision_model,
    with_drafter,
    write_tokenizer,
)
from mlx_models import ROUNDED
from support import answers, command, edit_json, manifest, read_json, refusal, run, succeeds
from tiny_models import tiny_config
from transformers import AutoConfig

from stages.engines import llama_cpp, mlx

FLOAT = "recipe=convert", "export=gguf"
CHATML = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}<assistant>"


def summary_and_card(*job):
    summary = succeeds("run", *job, "model.path=model", "output=out")
    succeeds("package", "out", "package", "--repo", "me/it")
    return summary, Path("package/README.md").read_text()


def test_the_families_that_are_said_to_load_are_those_that_the_engines_tests_run():
    wrapped = {name: AutoConfig.for_model(name).get_text_config().model_type for name in TOWERS}
    tested = {model_type for model_type, _ in MODELS.values()} | set(wrapped.values())
    assert set(mlx.MLX.known[0].families.split()) == tested
    assert set(llama_cpp.LLAMA_CPP.known[0].families.split()) == tested | set(wrapped)


@pytest.mark.parametrize("export", ["gptq", "awq"])
def test_a_default_job_that_its_usual_engine_would_misread_is_refused(export):
    tiny_config("llama4_text").save_pretrained("model")
    job = "plan", "recipe=gptq", "model.path=model"
    message = command(*job, f"export={export}").err
    assert "vLLM misreads Llama 4" in message and "Use export=compressed_tensors" in message
    assert "Loads in: vLLM" in succeeds(*job, "export=compressed_tensors")
    succeeds(*job, f"export={export}", "engine=sglang")


def test_a_head_that_vllm_would_pass_over_is_refused():
    gguf_model("lfm2", tie_word_embeddings=False)
    assert "as it uses the embedding" in refusal("recipe=fp8", "model.path=model")


def test_every_command_has_the_flags_that_the_file_needs():
    gguf_model("deepseek_v3", rope_parameters=KIMI_ROPE)
    summary, card = summary_and_card(*FLOAT)
    commands = [line for line in (summary + card).splitlines() if "llama-server" in line]
    assert len(commands) == 3 and all(line.endswith(" --yarn-beta-fast 1") for line in commands)
    assert answers("out") == {"llama_cpp": "loads", "ollama": "departs"}


def test_vllms_command_keeps_fp8_blocks_as_they_are(tiny):
    (served,) = manifest(run("recipe=fp8", "quant=fp8_block", f"model.path={tiny(head_dim=64)}"))[
        "commands"
    ]
    assert served.startswith("VLLM_USE_DEEP_GEMM_E8M0=0 vllm serve out")


@pytest.mark.parametrize(
    ("job", "name", "changes", "how"),
    [
        (
            ROUNDED,
            "gemma2",
            {"sliding_window": 4096, "max_position_embeddings": 8192},
            "up to a context of 4096",
        ),
        (ROUNDED, "phi3", {"rope_parameters": LONG_ROPE}, "on those under 128 tokens too"),
        (
            ROUNDED,
            "gpt_oss",
            {"rope_parameters": UNTRUNCATED_ROPE},
            "rounds the ends of YaRN's ramp",
        ),
        (FLOAT, "phi3", {"rope_parameters": LONG_ROPE}, "With --ctx-size 128 it is exact"),
        (FLOAT, "gpt_oss", {"rope_parameters": UNTRUNCATED_ROPE}, "rounds the ends of YaRN's ramp"),
    ],
    ids=["mlx-window", "mlx-longrope", "mlx-yarn", "gguf-longrope", "gguf-yarn"],
)
@pytest.mark.quick("mlx-window", "gguf-longrope")
def test_the_verdict_and_the_card_say_how_an_engine_departs(job, name, changes, how):
    gguf_model(name, **changes)
    summary, card = summary_and_card(*job)
    assert set(answers("out").values()) == {"departs"}
    assert (
        "Loads, with a difference, in" in summary
        and "Loads in" not in summary
        and "known to load" not in card
    )
    assert how in summary and how in card
    if name == "gemma2":
        assert read_json("out/config.json")["max_position_embeddings"] == 4096
        succeeds("verify", "out", "--against", "model")
    assert ("model.gguf --ctx-size 128" in summary) == ("ctx-size" in how)


def test_what_llama_cpp_cannot_do_of_a_tokenizer_is_in_its_verdict():
    model = write_tokenizer(gguf_model("qwen3", vocab_size=TOKENIZER_VOCAB), "qwen2")
    assert answers(run(*FLOAT, "model.path=model", output="plain"))["llama_cpp"] == "loads"
    edit_json(model / "tokenizer.json", normalizer={"type": "NFC"})
    assert all("does not compose accents" in text for text in summary_and_card(*FLOAT))


INEXACT = {
    "tools": "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML,
    "thinks unless told not to": CHATML
    + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "has the system text in the last turn": (
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{% if loop.last and "
        "messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }};{% endfor %}"
    ),
    "trims": CHATML.replace("m.content", "m.content | trim"),
    "counts the turns": CHATML.replace("m.role", "loop.index"),
    "has the date": "{{ strftime_now('%d %b') }}" + CHATML,
}


@pytest.mark.parametrize("name", INEXACT)
@pytest.mark.quick("tools", "has the system text in the last turn")
def test_a_template_that_a_modelfile_cannot_say_needs_a_newer_ollama(name):
    (gguf_model("mistral") / "chat_template.jinja").write_text(INEXACT[name])
    assert all("Ollama 0.30 or later" in text for text in summary_and_card(*FLOAT))
    assert (
        "TEMPLATE" not in Path("out/Modelfile").read_text() + Path("package/Modelfile").read_text()
    )
    assert not Path("package/template").exists()


def test_a_package_has_the_files_that_ollama_reads_from_the_hub():
    (gguf_model("mistral") / "chat_template.jinja").write_text(CHATML)
    edit_json("model/generation_config.json", temperature=0.7, top_k=20)
    assert not any("0.30" in text for text in summary_and_card(*FLOAT))
    assert (
        f'TEMPLATE """{Path("package/template").read_text()}"""'
        in Path("out/Modelfile").read_text()
    )
    assert json.loads(Path("package/params").read_text()) == {"temperature": 0.7, "top_k": 20}


@pytest.mark.parametrize("name", ["nemotron_h", "gemma4"])
def test_a_run_says_where_ollama_has_a_template_of_its_own(name):
    (gguf_model(name) / "chat_template.jinja").write_text(CHATML)
    assert "Ollama puts a chat template of its own" in succeeds("run", *FLOAT, "model.path=model")


@pytest.mark.parametrize("case", ["split", "qwen3_vl", "qwen3_5", "drafter"])
@pytest.mark.quick("split")
def test_what_only_a_newer_ollama_loads_is_written_for_it(case):
    if case in TOWERS:
        vision_model(case)
    else:
        with_drafter(gguf_model("qwen3_5")) if case == "drafter" else gguf_model("mistral")
    Path("model/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    summary, card = summary_and_card(
        *FLOAT, "engine=ollama", *["export.max_shard_gb=0.0001"] * (case == "split")
    )
    assert "Loads in: Ollama 0.30 or later" in summary and "Ollama 0.30 or later" in card
    for folder in ("out", "package"):
        named = [
            line.split()[1]
            for line in Path(folder, "Modelfile").read_text().splitlines()
            if "FROM" in line
        ]
        assert sorted(Path(folder, name) for name in named) == sorted(Path(folder).glob("*.gguf"))
    assert ("ollama run hf.co" in card) == (case != "split")
