"""`package --update`, and what a card says for its readers."""

import re
import shutil
from pathlib import Path

import gguf
import pytest
from rich.filesize import decimal as size
from support import ROOT, command, copied, edit_json, run, succeeds

import quantkiln
from quantkiln.publish.copies import Copy

ROUNDED = "recipe=gguf", "quant.effort=round"
CARD = Path("repo/README.md")


@pytest.fixture
def job(tiny):
    return *ROUNDED, f"model.path={tiny(num_hidden_layers=1, intermediate_size=256)}"


@pytest.fixture
def repo(job):
    succeeds(
        "package", run("-m", *job, "quant.type=Q4_0,Q8_0"), "repo", "--name", "a", "--repo", "me/a"
    )
    return Path("repo")


def contents_of(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def test_an_update_gives_what_packaging_all_would_and_keeps_what_the_user_wrote(job, repo):
    CARD.write_text(
        "".join(["---\nthumbnail: mine\n", CARD.read_text()[4:], "\nMy own words.\n"]).replace(
            "\n", "\r\n"
        )
    )
    Path("repo/.git/refs").mkdir(parents=True)
    Path("repo/runs/notes.txt").write_text("mine")
    run("-m", *job, "quant.type=Q6_K")
    succeeds("package", "out", "whole", "--name", "a", "--repo", "me/a")
    shutil.move("out/quant.type-Q6_K", "new")
    shutil.rmtree("out")
    assert "hf upload me/a" in succeeds("package", "new", "repo", "--update")
    updated, whole = contents_of("repo"), contents_of("whole")
    card = whole.pop(Path("README.md")).decode()
    expected = f"---\nthumbnail: mine\n{card[4:]}\nMy own words.\n".replace("\n", "\r\n")
    assert updated.pop(Path("README.md")).decode() == expected
    assert updated.pop(Path("runs/notes.txt")) == b"mine" and Path("repo/.git/refs").is_dir()
    assert updated.keys() == whole.keys()
    assert [
        name for name in whole if whole[name] != updated[name] and name.name != "quantkiln.json"
    ] == []
    assert (
        succeeds("verify", "repo").count("OK")
        == succeeds("replay", "repo", job[-1]).count("Identical")
        == 3
    )


def test_a_type_is_replaced_with_all_its_parts(job, repo):
    split = run(*job, "quant.type=Q8_0", "export.max_shard_gb=0.0003", output="split")
    assert "Replaced: a-Q8_0.gguf" in succeeds("package", split, "repo", "--update")
    assert not Path("repo/a-Q8_0.gguf").exists() and len(parts := list(repo.glob("a-Q8_0-0*"))) > 1
    assert all(f"]({part.name})" in CARD.read_text() for part in parts)
    assert succeeds("verify", "repo").count("OK") == 2


def test_one_file_becomes_a_ladder(job):
    succeeds("package", run(*job), "repo", "--update", "--name", "a")
    succeeds("package", run(*job, "quant.type=Q8_0", output="other"), "repo", "--update")
    assert sorted(path.name for path in Path("repo/runs").iterdir()) == ["Q4_K_M", "Q8_0"]
    assert not Path("repo/quantkiln.json").exists() and not Path("repo/Modelfile").exists()
    assert succeeds("verify", "repo").count("OK") == 2


def test_a_folder_joins_other_folders_and_none_joins_a_checkpoint(job):
    job = "recipe=gptq", *job[1:]
    succeeds("package", run("-m", *job, "quant.bits=4,8"), "repo")
    with Path("repo/quant.bits-4/README.md").open("a") as card:
        card.write("Mine.")
    succeeds("package", run("-m", *job, "quant.bits=3") / "quant.bits-3", "repo", "--update")
    assert (
        succeeds("verify", "repo").count("OK") == 3
        and "[quant.bits-3](quant.bits-3)" in CARD.read_text()
    )
    assert Path("repo/quant.bits-4/README.md").read_text().endswith("Mine.")
    succeeds("package", "out/quant.bits-4", "one")
    succeeds("package", "out/quant.bits-4", "one", "--update")
    assert "only the same scheme" in command("package", "out/quant.bits-8", "one", "--update").err


def test_a_ladder_of_an_earlier_release_is_updated():
    copied(ROOT / "tests/released/2dae3db/ladder", "repo")
    source = f"model.path={ROOT / 'tests/released/source'}"
    succeeds("package", run(*ROUNDED, source, "quant.type=Q5_0"), "repo", "--update")
    assert succeeds("verify", "repo").count("OK") == 3 and "(tiny-Q5_0.gguf)" in CARD.read_text()


def fail_to_copy(monkeypatch):
    def write(copy, target):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Copy, "write", write)


OBSTACLES = {
    "between quantkiln's marks": lambda _: CARD.write_text(
        CARD.read_text().replace("## Serving", "## Mine")
    ),
    "exactly one part": lambda _: CARD.write_text("All mine."),
    "which no package wrote": lambda _: Path("repo/a-Q6_K.gguf").write_text("mine"),
    "Modelfile has": lambda _: Path("repo/runs/Q4_0/Modelfile").write_text("mine"),
    "disk is full": fail_to_copy,
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_what_stops_an_update_changes_nothing(job, repo, message, monkeypatch):
    new = run(*job, "quant.type=Q6_K", output="new")
    OBSTACLES[message](monkeypatch)
    before = contents_of(".")
    assert message in command("package", new, repo, "--update").err
    assert contents_of(".") == before


@pytest.mark.further
def test_another_model_or_a_plain_output_takes_no_update(job, repo, tiny):
    other = run(*ROUNDED, f"model.path={tiny()}", output="other")
    assert "different models" in command("package", other, repo, "--update").err
    assert "is no package" in command("package", "out", other, "--update").err
    assert "is named a" in command("package", "out", repo, "--update", "--name", "b").err


def test_the_card_has_links_the_prompt_the_experts_and_each_warning_once(tiny):
    model = copied(tiny("mixtral", num_hidden_layers=1))
    template = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}\n\n{% endfor %}<assistant>"
    edit_json(model / "tokenizer_config.json", chat_template=template)
    succeeds(
        "package",
        run("-m", *ROUNDED, "model.path=model", "quant.type=Q4_K_M,Q4_0,Q8_0"),
        "repo",
        "--name",
        "a",
    )
    card = CARD.read_text()
    assert re.findall(r"^\| \[(.*?)\]\(\1\)", card, re.MULTILINE) == [
        "a-Q4_0.gguf",
        "a-Q4_K_M.gguf",
        "a-Q8_0.gguf",
    ]
    assert (
        "context is 256 tokens" in card
        and "    {system_prompt}\n    \n    <user>\n    {prompt}\n" in card
    )
    assert "| 8 GB | a-Q8_0.gguf" in card and re.findall(r"--model \./(\S+)", card) == [
        "a-Q8_0.gguf"
    ]
    assert re.findall(r"- (.*): [\d.]+% of the weights get a larger type", card) == [
        "a-Q4_K_M.gguf"
    ]
    tensors = gguf.GGUFReader("repo/a-Q8_0.gguf").tensors
    experts = sum(int(tensor.n_bytes) for tensor in tensors if "_exps" in tensor.name)
    assert f"Experts: {size(experts)}, which llama.cpp's --cpu-moe" in card
    assert (
        quantkiln.plan("gguf", {"model.path": "model", "quant.type": "Q8_0"}).expert_bytes
        == experts
    )
