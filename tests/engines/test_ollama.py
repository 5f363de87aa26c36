"""GGUF files in the real Ollama."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import transformers
from gguf_models import (
    MODELS,
    TOKENIZER_VOCAB,
    TOWERS,
    gguf_model,
    vision_model,
    with_drafter,
    write_tokenizer,
)
from real_engines import installed
from support import command, edit_json, manifest, pretrained, run

from stages.engines.ollama_server import Ollama, call

pytestmark = pytest.mark.engine
CASES = [
    *(name for name in MODELS),
    *(f"{name}, tower" for name in TOWERS),
    "qwen3_5, drafter",
    "glm4_moe, drafter",
]
TEMPLATES = {
    "with a default system text and odd signs": (
        "{{ bos_token }}{% if messages[0].role != 'system' %}[system]\"\"\"{{ '{{ .Prompt }}' "
        "}}\\ kind.\n{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"
    ),
    "without a system role": (
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}\n{% elif m.role == "
        "'assistant' %}"
        "A: {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}A:"
    ),
    "for parts": "{% for m in messages %}{{ m.role }}: {{ m.content[0].text }};{% endfor "
    "%}assistant:",
}


@pytest.fixture(scope="module")
def engine():
    return Ollama.at(installed("ollama"), 120)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.in_ci(
    "llama3",
    "qwen3",
    "qwen3_moe",
    "gemma3",
    "gemma4",
    "qwen3_5",
    "deepseek_v3",
    "gpt_oss",
    "gemma3, tower",
    "qwen3_vl, tower",
    "qwen3_5, drafter",
)
def test_it_does_what_a_run_says_of_it(engine, case):
    name = case.removesuffix(", tower").removesuffix(", drafter")
    if case.endswith("tower"):
        vision_model(name)
        write_tokenizer(Path("model"), "gemma") if name == "gemma3" else None
    else:
        sizes = {"vocab_size": TOKENIZER_VOCAB} | (
            {"vocab_size_per_layer_input": TOKENIZER_VOCAB} if "4" in name else {}
        )
        model = write_tokenizer(gguf_model(name, **sizes), "gemma" if "gemma" in name else "qwen2")
        with_drafter(model) if case.endswith("drafter") else None
    edit_json("model/tokenizer_config.json", chat_template=None)  # it is asked with plain text
    config = Path(
        "model/config.json"
    )  # Ollama lets a token see one more than the window, which a short one shows
    config.write_text(config.read_text().replace('"sliding_window": 16', '"sliding_window": 256'))
    output = run("recipe=convert", "export=gguf", "model.path=model")
    result = command("verify", output, "--engine", "ollama", "--engine-path", engine.program)
    said = manifest(output)["checkpoints"]["."]["engines"]["ollama"]
    assert (said == {"answer": "loads", "reasons": []}) == ("OK" in result.out), result.out


@contextmanager
def serving(engine, output):
    first, _, rest = (output / "Modelfile").read_text().partition("\n")
    assert first == "FROM ./model.gguf"
    with engine.serving([output / "model.gguf"], rest) as server:
        yield partial(call, server)


@pytest.mark.parametrize("name", TEMPLATES)
def test_it_lays_out_a_chat_as_transformers_does(engine, name):
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), "qwen2")
    edit_json(model / "tokenizer_config.json", chat_template=TEMPLATES[name])
    edit_json(model / "generation_config.json", temperature=0.25)
    chat = [
        {"role": role, "content": f"text {at}"}
        for at, role in enumerate(("system", "user", "assistant", "user"))
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with serving(engine, run("recipe=convert", "export=gguf", "model.path=model")) as ask:
        assert "0.25" in ask("show")["parameters"]
        result = {"role": "tool", "content": " 4 "}
        for messages in (
            chat,
            chat[1:],
            chat[3:],
            [*chat[1:3], chat[0], chat[3]],
            [*chat[:3], result],
        ):
            given = (
                [each | {"content": [{"text": each["content"]}]} for each in messages]
                if "parts" in name
                else messages
            )
            found = ask("chat", messages=messages, _debug_render_only=True)["_debug_info"][
                "rendered_template"
            ]
            assert found == tokenizer.apply_chat_template(
                given, add_generation_prompt=True, tokenize=False
            )


def test_it_stops_at_each_stop_token(engine):
    model = write_tokenizer(
        gguf_model("qwen3", vocab_size=TOKENIZER_VOCAB, rope_parameters=None), "qwen2"
    )
    ids = transformers.AutoTokenizer.from_pretrained(model)(
        "The kiln", return_tensors="pt"
    ).input_ids
    edit_json(
        model / "generation_config.json",
        eos_token_id=[2, int(pretrained(model)(ids).logits[0, -1].argmax())],
    )
    with serving(engine, run("recipe=convert", "export=gguf", "model.path=model")) as ask:
        reply = ask(
            "generate", prompt="The kiln", raw=True, options={"temperature": 0, "num_predict": 3}
        )
    assert reply["done_reason"] == "stop"


@pytest.mark.slow
def test_an_instruct_model_answers_a_chat_and_stops(engine):
    job = "recipe=gguf", "quant.effort=round", "evaluate.enabled=false", "engine=ollama"
    with serving(engine, run(*job, "model.path=HuggingFaceTB/SmolLM2-135M-Instruct")) as ask:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = ask("chat", messages=messages, options={"temperature": 0, "num_predict": 200})
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
