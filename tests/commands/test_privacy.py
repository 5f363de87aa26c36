"""No folder of the user's is named in what they publish."""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import gguf
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import (
    IDS,
    copied,
    edit_json,
    forked,
    manifest,
    pretrained,
    run,
    succeeds,
    write_adapter,
    write_ids,
)

import quantkiln

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
SECRET = "acme"  # in the name of each folder that a job's inputs and outputs lie in
STAGE = """
from dataclasses import dataclass
from pathlib import Path

@dataclass
class Tell:
    file: Path
    named: str

    def run(self, store, ctx):
        ctx.warn(f"Read {self.file} and {ctx.input(Path(self.named))}.", {"read": [self.named]})
"""
RECIPE = {
    "defaults": ["base", "_self_"],
    "stages": {
        "tell": {"_target_": "telling.Tell", "needs": ["load"]},
        "calibrate": {"needs": ["tell"]},
    },
}
# What a job may have, as words with {} for the folder. Most of them are warned of.
FEATURES = {
    "a short text": "data.path={}/a.txt",
    "chats and the shipped text": "data.path=[mixed,{}/chats.jsonl]",
    "a dataset's folder": "data.path={}/splits",
    "a pattern": "data.path={0}/splits data.files=" + SECRET + "-inner/*.txt",
    "a loader's files": "data.path=json data.files={}/chat*.jsonl data.column=messages",
    "a cache of datasets": "data.cache_dir={}/absent",
    "texts to score": "evaluate.path={}/kinds",
    "a text that is calibrated on": "data.path={0}/ids.jsonl evaluate.path={0}/ids.jsonl",
    "a text that is not read": "evaluate.path={}/ids.jsonl evaluate.enabled=false",
    "a reference": "evaluate.reference={}/model",
    "an adapter": "model.adapter={}/adapter",
    "nothing to dequantize": "model.dequantize=true",
    "a cache": "cache.dir={}/cache",
    "a stage": "recipe={0}/mine.yaml +stages.tell.file={0}/a.txt +stages.tell.named={0}/ids.jsonl",
    "a sweep": "-m data.path={0}/a.txt,{0}/ids.jsonl",
}
EXPORTS = ("quant=gptq export=gptq quant.group_size=32", "quant=gguf export=gguf quant.type=Q4_0")
CARDS = {
    "none": None,
    "PEFT's": "base_model: {0}/base\ntags: ['base_model:adapter:{0}/base', lora]",
    "with links": "license: other\nlicense_link: {0}/LICENSE\nlicense_name: {0}/terms\nlanguage: "
    "[en, {0}/x]",
    "broken": "tags: [{0}/x",
}


@pytest.fixture(scope="module")
def inputs(tiny, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("inputs")):
        write_adapter(copied(tiny(**SMALL)))
        write_ids(Path("ids.jsonl"), IDS[:4])
        Path("chats.jsonl").write_text(
            json.dumps({"messages": [{"role": "assistant", "content": "Yes. " * 9}]})
        )
        for name in (
            "a.txt",
            "splits/train.txt",
            "splits/test.txt",
            f"splits/{SECRET}-inner/b.txt",
            "kinds/one.txt",
        ):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text("A few words of text.")
        Path(f"kinds/{SECRET}.docx").touch()
        Path("telling.py").write_text(STAGE)
        Path("mine.yaml").write_text(json.dumps(RECIPE))
    return folder


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(
        [f"clients/{SECRET}", f"./{SECRET}", f"../{SECRET}-home/{SECRET}", f"ROOT/{SECRET}", SECRET]
    ),
    st.lists(st.sampled_from(list(FEATURES)), min_size=3, max_size=6, unique=True),
    st.sampled_from(EXPORTS),
    st.sampled_from(list(CARDS)),
)
@example(
    f"clients/{SECRET}",
    ["a short text", "a stage", "texts to score", "an adapter"],
    EXPORTS[1],
    "PEFT's",
)
@example(
    SECRET,
    ["a pattern", "a text that is not read", "a cache of datasets"],
    EXPORTS[1],
    "with links",
)
@example(
    SECRET,
    ["a loader's files", "a reference", "nothing to dequantize", "a cache"],
    EXPORTS[0],
    "broken",
)
@example(SECRET, ["a dataset's folder"], EXPORTS[0], "none")
@example(SECRET, ["a sweep"], EXPORTS[1], "none")
def test_no_packaged_file_names_a_folder_of_the_job(
    inputs, monkeypatch, form, features, export, card
):
    start = Path(tempfile.mkdtemp(dir="."), f"{SECRET}-home").absolute()
    start.mkdir()
    monkeypatch.setattr(sys, "path", [each for each in sys.path if SECRET not in each])
    sys.modules.pop("telling", None)
    with chdir(start):
        folder = shutil.copytree(inputs, form.replace("ROOT", str(start)))
        if CARDS[card]:
            Path(folder, "model/README.md").write_text(
                f"---\n{CARDS[card].format(folder)}\n---\nFrom {folder}/a.txt"
            )
        edit_json(Path(folder, "model/config.json"), _name_or_path=f"{folder}/base")
        given = {"recipe": "recipe=base", "model.path": f"model.path={folder}/model"}
        for feature in features:  # of those that set one group's keys, the first holds
            words = {
                word.partition("=")[0]: word for word in FEATURES[feature].format(folder).split()
            }
            groups = {key.partition(".")[0] for key in given} & {"data", "evaluate"}
            given |= {} if groups & {key.partition(".")[0] for key in words} else words
        brief = "data.samples=4", "data.seq_len=48", "evaluate.seq_len=48", "quant.effort=fast"
        succeeds(
            "package",
            run(*given.values(), *export.split(), *brief, output=f"{folder}/out"),
            "package",
        )
        for path in Path("package").rglob("*"):
            content = str(path).encode() + (path.read_bytes() if path.is_file() else b"")
            assert SECRET.encode() not in content, (
                path,
                content[content.index(SECRET.encode()) - 200 :][:300],
            )


def test_a_warning_keeps_its_sense_and_its_files_name(tiny):
    Path("clients/acme").mkdir(parents=True)
    Path("clients/acme/a.txt").write_text("A few words of text.")
    output = run(
        "recipe=w8a8",
        f"model.path={tiny(**SMALL)}",
        "data.path=clients/acme/a.txt",
        "evaluate.enabled=false",
    )
    succeeds("package", output, "package")
    (warning,) = [
        each
        for each in manifest(output)["warnings"]
        if each.startswith("clients/acme/a.txt gives only")
    ]
    assert f"- {warning.removeprefix('clients/acme/')}" in Path("package/README.md").read_text()


def test_a_file_has_the_sources_tags_but_for_paths_and_other_formats(tiny):
    tags = (
        "[base_model:adapter:/home/me/base, 'C:\\me', onnx, Safetensors, 4-bit, lora, "
        "arxiv:1234.5678]"
    )
    (copied(tiny(**SMALL)) / "README.md").write_text(
        f"---\ntags: {tags}\nlicense_link: https://a.org/terms\n---\n"
    )
    fields = gguf.GGUFReader(
        run("recipe=convert", "export=gguf", "model.path=model") / "model.gguf"
    ).fields
    assert fields["general.tags"].contents() == ["lora", "arxiv:1234.5678"]
    assert fields["general.license.link"].contents() == "https://a.org/terms"


@pytest.mark.posix("a symbolic link needs a privilege on Windows")
def test_a_run_takes_only_the_files_that_a_package_would_and_lists_the_rest(tiny):
    model = copied(tiny(**SMALL))
    before = os.listdir(model)
    (model / "runs").mkdir()
    for name in ("runs/events.out", "trainer_state.json", "LICENSE", "../key"):
        (model / name).write_text("text")
    (model / "README.md").write_text("---\nlicense: mit\n---\nTrained on what a client gave.")
    (model / "NOTICE").symlink_to(Path("key").absolute())
    told = succeeds("run", "recipe=fp8", "model.path=model", "output=out")
    assert sorted(os.listdir("out")) == sorted([*before, "LICENSE", "quantkiln.json"])
    assert "no loader reads them: NOTICE, README.md, trainer_state.json and runs/events.out" in told
    succeeds("package", "out", "package")
    assert "license: mit" in Path("package/README.md").read_text()
    assert "trainer_state" not in Path("package/quantkiln.json").read_text()


def test_a_user_without_a_name_can_run_and_package(tiny, data, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: {}["uid not found"])
    succeeds(
        "package",
        run("recipe=w8a8", f"model.path={tiny(**SMALL)}", *data, "evaluate.enabled=false"),
        "package",
    )


def _killed_with_inputs_in_memory(folder, how):
    import quantkiln.api

    quantkiln.api.run_job = lambda *_: os.kill(os.getpid(), signal.Signals[how])
    quantkiln.run("fp8", {"output": "out"}, model=pretrained(folder), data=["A client's text."])


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
@pytest.mark.further
def test_the_next_run_clears_the_rows_and_the_model_that_a_killed_one_was_given(tiny, how):
    forked(_killed_with_inputs_in_memory, tiny(**SMALL), how).join(120)
    assert list(Path().rglob("data.jsonl")) and list(Path().rglob("model.safetensors"))
    if how == "SIGTERM":
        run("recipe=fp8", f"model.path={tiny(**SMALL)}")
    else:
        quantkiln.run("fp8", {"output": "out"}, model=pretrained(tiny(**SMALL)))
    assert os.listdir() == ["out"]
