"""The docs' own files and commands, with small models under the names that they use."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from real_engines import installed
from safetensors.torch import load_file
from support import ROOT, build_model, copied, succeeds, write_adapter, write_drafter

from quantkiln.compose.old_flags import FLAGS, WITHOUT_KEY
from stages.data.shipped import some_prose

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)


@pytest.fixture
def placeholders(tiny, monkeypatch):
    llama = tiny(num_key_value_heads=4, num_hidden_layers=2, intermediate_size=256)
    models = {"MODEL": llama, "databricks/dbrx-instruct": tiny("dbrx")}
    models |= dict.fromkeys(
        ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"], llama
    )
    for name, folder in models.items():
        Path(name).parent.mkdir(exist_ok=True)
        copied(folder, name)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    build_model(Path("PHI3"), "phi3", **sizes, pad_token_id=0)
    build_model(Path("ERNIE"), "ernie4_5", **sizes, head_dim=16)
    write_adapter(llama)
    os.rename("adapter", "my-lora")
    write_drafter()
    os.rename("drafter", "DRAFTER")
    for name in ("calibration.txt", "held_out.txt"):
        Path(name).write_text(some_prose())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in ("prune", "narrow", "ernie"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```sh" in page.read_text()], ids=lambda page: page.stem
)
@pytest.mark.quick("README", "stages")
@pytest.mark.in_ci(
    "README",
    "stages",
    "budgets",
    "checks",
    "data",
    "engines",
    "families",
    "migrating",
    "mlx",
    "publishing",
    "python",
    "walkthrough",
)
def test_the_commands_work(page, placeholders, monkeypatch):
    if page.stem == "walkthrough":
        monkeypatch.setenv("PATH", str(installed("llama_cpp") / "bin"), prepend=os.pathsep)
    assert followed(page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", [str(page.relative_to(ROOT)) for page in PAGES])
@pytest.mark.parametrize("release", ["39fba6e", "9d0d84a", "2dae3db"])
def test_the_commands_of_each_release_work(release, name, placeholders, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not each.endswith("/work")])
    sys.modules.pop("phi3", None)  # the releases' pages have a module of that name
    text = subprocess.run(
        ["git", "show", f"{release}:{name}"], cwd=ROOT, capture_output=True, text=True
    ).stdout
    if "```sh" not in text:
        pytest.skip("that release has no commands there")
    assert followed(text)


@pytest.mark.slow
def test_the_walkthrough_works_on_a_real_model(monkeypatch):
    monkeypatch.setenv("PATH", str(installed("llama_cpp") / "bin"), prepend=os.pathsep)
    page = (ROOT / "docs/walkthrough.md").read_text()
    files = {title: text for _, title, text in BLOCK.findall(page)}
    Path("questions.csv").write_text(files["questions.csv"])
    exec(files["train.py"], {})
    (briefly,) = re.findall(r"add `(data\.samples.*?)`", page)
    followed(page.replace("output=ladder", f"output=ladder {briefly}"))
    assert all(Path(name).is_file() for name in re.findall(r"upload/[\w./-]+", page))
    card = Path("upload/README.md").read_text()
    assert "Trained on the studio" in card and "## Answers" in card
    assert (
        succeeds("verify", "upload", "--engine", "llama_cpp").count("llama.cpp's log-probabilities")
        == 4
    )


def followed(page):
    """How many commands it has."""
    ran = 0
    for language, title, text in BLOCK.findall(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text)
        elif language == "python":
            exec(text, {})
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            if (words := shlex.split(line, comments=True)) and words[0] in ("run", "quantkiln"):
                succeeds(*words[words[0] == "quantkiln" :])
                ran += 1
            elif words[:1] == ["echo"] and words[2] == ">>":
                with open(words[3], "a") as file:
                    print(words[1], file=file)
    return ran


def test_the_example_stage_prunes_what_it_says(placeholders):
    for _, title, text in BLOCK.findall((ROOT / "docs/stages.md").read_text()):
        if title:
            Path(title).write_text(text)
    assert len([line for line in Path("prune.py").read_text().splitlines() if line]) <= 15
    succeeds("run", "recipe=pruned.yaml", "model.path=MODEL", "+stages.prune.share=0.5")
    tensors = load_file("outputs/pruned/model.safetensors")
    zeros = [
        (tensors[f"model.layers.1.mlp.{name}_proj.weight"].float() == 0).float().mean()
        for name in ("down", "up")
    ]
    assert zeros == pytest.approx([0.5, 0], abs=0.01)


@pytest.mark.slow
def test_the_workflows_pass_actionlint():
    blocks = BLOCK.findall((ROOT / "docs/sweeps.md").read_text())
    (text,) = [text for _, title, text in blocks if "workflows" in title]
    for workflow in (text, (ROOT / ".github/workflows/tests.yml").read_text()):
        subprocess.run(
            [installed("actionlint") / "bin/actionlint", "-"], input=workflow, text=True, check=True
        )


def test_the_page_of_keys_is_current():
    generated = runpy.run_path(str(ROOT / "docs/generate_keys.py"))["page"]()
    assert (ROOT / "docs/keys.md").read_text() == generated, "run `make docs`"


def test_every_old_flag_has_a_row():
    documented = set(re.findall(r"`--(\w+)`", (ROOT / "docs/migrating.md").read_text()))
    assert documented == {*FLAGS, *WITHOUT_KEY}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]
