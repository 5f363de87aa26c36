import getpass
import json
import os
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard
from support import (
    IDS,
    command,
    commit,
    copied,
    digests,
    edit_json,
    manifest,
    pretrained,
    provenance,
    read_json,
    run,
    succeeds,
    write_ids,
)

from quantkiln.publish.allowed import Allowed
from stages.data.shipped import some_prose
from stages.families.demo import write_byte_tokenizer

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


def assert_private(folder, *places):
    for path in folder.rglob("*"):
        content = path.read_bytes()
        assert not [
            place
            for place in (Path.home(), Path.cwd().parent, *places)
            if f"{place}/".encode() in content
        ], path
        if path.name in ("quantkiln.json", "recipe.yaml", "README.md", "config.json"):
            assert getpass.getuser().encode() not in content, path


@pytest.fixture
def source(tiny, monkeypatch):
    """As the Hub's cache has it."""
    monkeypatch.setenv("LOGNAME", "someone")
    folder = copied(tiny(**SMALL), "my hub/models--org--base/snapshots/0123abc").absolute()
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe source's card.")
    (folder / "LICENSE").write_text("Its terms.")
    (folder / "training.log").write_text(f"Saved to {Path.home()}/runs")
    edit_json(
        folder / "config.json", _name_or_path="/mnt/someone/base", vision_tower="/mnt/models/clip"
    )
    return folder


@pytest.mark.parametrize(
    "job",
    [
        "recipe=gptq export=compressed_tensors quant.group_size=32",
        "recipe=fit export=gguf budget.bits=8",
    ],
)
@pytest.mark.quick("recipe=fit export=gguf budget.bits=8")
def test_a_package_is_private_whole_and_can_be_made_again(source, job):
    name, shown = ("<b>ids|", r"&lt;b&gt;ids\|") if os.name == "posix" else ("&ids", "&amp;ids")
    text = write_ids(Path(f"someone's {name}.jsonl")).absolute()
    texts = [
        f"{key}.{each}"
        for key in ("data", "evaluate")
        for each in (f"path={text}", "samples=8", "seq_len=64")
    ]
    output = run(
        *job.split(), f"model.path={source}", *texts, output=Path("someone/out").absolute()
    )
    before = {path: path.read_bytes() for path in output.iterdir()}
    package = Path("package")
    succeeds("package", output, package)
    assert output / "training.log" not in before and provenance(output)["unneeded"] == [
        "training.log"
    ]
    assert before == {path: path.read_bytes() for path in output.iterdir()}
    assert_private(package, "/mnt")
    assert (package / "LICENSE").read_text() == "Its terms."
    card = ModelCard.load(package / "README.md")
    assert (card.data.base_model, card.data.base_model_relation, card.data.license) == (
        "org/base",
        "quantized",
        "apache-2.0",
    )
    assert f"| user's {shown} | {manifest(output)['metrics']['kl']:.3g} ±" in card.text
    assert f"512 tokens of user's {shown}.jsonl" in card.text
    assert any(
        line in card.text for line in ("    vllm serve . ", "    llama-server --model ./base-")
    )
    assert manifest(package)["config"]["model"]["revision"] == "0123abc"
    assert "revision: 0123abc" in (package / "recipe.yaml").read_text()
    succeeds("verify", package, "--against", source)
    places = (
        f"model.path={source}",
        f"data.path={shutil.copy(text, 'moved.jsonl')}",
        "evaluate.path=moved.jsonl",
    )
    assert "Identical" in succeeds("replay", package, *places)
    again = run(f"recipe={package}/recipe.yaml", *places, output="again")
    (weights,) = [name for name in digests(again) if name.startswith("model.")]
    assert digests(again)[weights] in digests(package).values()
    write_ids(Path("moved.jsonl"), IDS.flip(0))
    assert "moved.jsonl has changed" in command("replay", package, *places).out


@pytest.mark.posix("a symbolic link needs a privilege on Windows")
def test_only_what_a_loader_or_a_licence_needs_is_published(tiny):
    model = copied(tiny(**SMALL))
    private = [
        "train.jsonl",
        "wandb/run/output.log",
        "training_args.json",
        "train.py",
        "vocab_notes.txt",
        "README.md",
    ]
    public = {
        "LICENSE.txt": "terms",
        "own.py": "from .helper import x",
        "helper.py": "x = config.own_kind",
    }
    for name, text in (
        dict.fromkeys(private, '{"output_dir": "/srv/client/run1"}') | public
    ).items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)
    Path("key").write_text("client")
    (model / "NOTICE").symlink_to(Path("key").absolute())
    labels = {"0": "/sports/tennis", "1": "/arts/music/jazz"}
    kept = {
        "id2label": labels,
        "own_kind": "wide",
        "own_count": 3,
        "auto_map": {"AutoModel": "own.Model"},
    }
    secrets = {
        "command": "train.py --data /srv/client/train.jsonl",
        "log": {"url": "file:///srv/client"},
    }
    secrets |= {
        "gh_token": "client",
        "run_mode": "train.py --data /srv/client",
        "log_format": "file:///srv/client",
    }
    edit_json(
        model / "config.json",
        **kept,
        **secrets,
        my_token="client",
        train_config={"prompt_template": "a client"},
    )
    for name in ("tokenizer_config.json", "generation_config.json"):
        edit_json(model / name, hub_token="client", **secrets)
    converted = run("recipe=convert", "export=hf", f"model.path={model}", output="converted")
    told = " ".join(provenance(converted)["unneeded"])
    told += succeeds("package", run("recipe=fp8", f"model.path={converted}"), "package")
    assert all(name in told for name in (*private, "NOTICE", "config.json: command", "log.url"))
    files = {path.name: path.read_bytes() for path in Path("package").iterdir()}
    assert not [
        name for name, content in files.items() if b"client" in content or b"train.jsonl" in content
    ]
    assert (
        public.keys() <= files.keys() and kept.items() <= read_json("package/config.json").items()
    )
    succeeds("verify", "package", "--against", model)
    assert "Identical" in succeeds("replay", "package", f"model.path={converted}")


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_text", "gpt_neo", "nemotron_h", "qwen3_5", "mistral3"]
)
def test_a_config_as_transformers_saves_it_loses_no_key(family):
    transformers.CONFIG_MAPPING[family]().save_pretrained("model")
    assert Allowed(Path("model"), None).keys("config.json", []) == read_json("model/config.json")


@pytest.mark.posix("a symbolic link needs a privilege on Windows")
def test_a_linked_tokenizer_stops_the_package_until_it_is_copied_in(tiny):
    file = copied(tiny(**SMALL)) / "tokenizer.json"
    file.symlink_to(file.rename("elsewhere.json").absolute())
    job = "recipe=convert", "export=hf", "model.path=model", "overwrite=true"
    assert "tokenizer.json came through links" in command("package", run(*job), "package").err
    Path("elsewhere.json").replace(file)
    succeeds("package", run(*job), "package")
    assert Path("package/tokenizer.json").exists()


def test_a_card_is_true_to_what_was_done(shrunk):
    model = copied(shrunk("gemma3"), "models--org--base/snapshots/0123abc")
    text = read_json(model / "config.json")["text_config"]
    edit_json(model / "config.json", text_config=text | {"query_pre_attn_scalar": text["head_dim"]})
    write_byte_tokenizer(model)
    (model / "README.md").write_text(
        "---\nlanguage: [no, en]\npipeline_tag: image-text-to-text\n---\n"
    )
    rotated = run("recipe=rotate", f"model.path={model}", output="rotated")
    succeeds(
        "package", run("recipe=gguf", "quant.effort=round", f"model.path={rotated}"), "package"
    )
    card = ModelCard.load("package/README.md")
    assert (card.data.language, card.data.pipeline_tag) == (["no", "en"], "text-generation")
    assert (
        card.data.base_model == "org/base"
        and "rotated, so adapters made for the source do not fit" in card.text
    )


def test_a_card_claims_nothing_that_is_not_known(tiny):
    told = succeeds("package", run("recipe=fp8", f"model.path={tiny(**SMALL)}"), "package")
    card = ModelCard.load("package/README.md")
    assert "--license" in told and "--base-model" in told
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "did not measure" in card.text and "KL" not in card.text
    succeeds("package", "out", "named", "--base-model", "a/b", "--license", "mit")
    assert ModelCard.load("named/README.md").data.license == "mit"


@pytest.mark.parametrize(
    ("words", "library"),
    [
        ("recipe=fp8", "transformers"),
        ("recipe=fp8 quant=fp8_static export=fp8", "vllm"),
        ("recipe=mlx", "mlx"),
    ],
)
def test_a_card_names_a_library_that_loads_it(tiny, data, words, library):
    succeeds("package", run(*words.split(), f"model.path={tiny(**SMALL)}", *data), "package")
    assert ModelCard.load("package/README.md").data.library_name == library


def test_a_file_that_the_hub_would_not_take_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("quantkiln.publish.contents.HUB_FILE_LIMIT", 1000)
    output = run("recipe=convert", "export=gguf", f"model.path={tiny(**SMALL)}")
    assert "Split it with export.max_shard_gb" in command("package", output, "package").err


def test_what_is_not_fit_to_publish_is_refused(tiny, scored):
    job = "recipe=fp8", f"model.path={tiny(**SMALL)}"
    command("run", *job, *scored, "evaluate.max_kl=0", "output=missed")
    assert "missed its bound" in command("package", "missed", "package").err
    run(*job)
    assert "is not empty" in command("package", "out", "missed").err
    assert "lies inside the input" in command("package", "out", "out/package").err
    Path("out/config.json").write_text("{}")
    assert "config.json has 2 bytes" in command("package", "out", "package").err
    assert not Path("package").exists()


@pytest.mark.slow
def test_the_whole_way_from_a_sweep_to_a_package():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    Path("recipes").mkdir()
    Path("calibration.txt").write_text(some_prose() * 8)
    Path("held_out.txt").write_text(" ".join(reversed(some_prose().split("."))) * 4)
    recipe = {
        "defaults": ["gptq", {"override /export": "compressed_tensors"}, "_self_"],
        "model": {"path": name},
        "data": {"path": "calibration.txt", "samples": 4, "seq_len": 128},
        "quant": {"effort": "fast", "group_size": 64, "bits": 3},
        "evaluate": {"path": "held_out.txt", "samples": 4, "seq_len": 64, "max_kl": 0.02},
    }
    Path("recipes/prod.yaml").write_text(json.dumps(recipe))
    commit()
    assert command("run", "-m", "recipe=prod", "quant.bits=3,8", "output=sweep").code == 1
    runs = json.loads(succeeds("compare", "sweep", "--baseline", "quant.bits-3", "--json"))
    assert [(each["failed"], each["best"]) for each in runs] == [(True, False), (False, True)]
    recipe["quant"]["bits"] = 8
    Path("recipes/prod.yaml").write_text(json.dumps(recipe))
    review = succeeds("diff", "HEAD:recipes/prod.yaml", "recipes/prod.yaml", "--markdown")
    assert review.startswith("- Size: ") and "| quant.bits | 3 | 8 |" in review
    succeeds("package", "sweep/quant.bits-8", "package")
    assert_private(Path("package"))
    assert (
        ModelCard.load("package/README.md").data.to_dict().items()
        >= {"base_model": name, "license": "apache-2.0"}.items()
    )
    succeeds("verify", "package", "--against", name)
    tokenizer = transformers.AutoTokenizer.from_pretrained("package")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(
        pretrained("package").generate(**asked, max_new_tokens=12, do_sample=False)[0]
    )
