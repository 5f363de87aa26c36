import gc
import os
import re
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import ROOT, build_model, write_ids
from tiny_models import build_tiny

from pipeline.digest import OWN_PACKAGES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
gc.set_threshold(200_000)  # as the command line does
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`quick` names the cases that `make test` runs.

    The others are `further`. Those that `in_ci` lacks are `slow`.
    """
    for item in items:
        if (quick := item.get_closest_marker("quick")) and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.further)
        if (in_ci := item.get_closest_marker("in_ci")) and item.callspec.id not in in_ci.args:
            item.add_marker(pytest.mark.slow)
        if (posix := item.get_closest_marker("posix")) and os.name != "posix":
            item.add_marker(pytest.mark.skip(reason=posix.args[0]))


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(obj):
    """A name that is no case's would drop a test from `make test` in silence."""
    items = yield
    for quick in (
        mark for mark in getattr(obj, "pytestmark", ()) if items and mark.name in ("quick", "in_ci")
    ):
        cases = [item.callspec.id for item in items]
        assert set(quick.args) <= set(cases), f"{obj.__name__} has only the cases {cases}"
    return items


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test has a working folder and a cache of its own."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        torch.backends.mps, "is_available", lambda: False
    )  # the tests expect the CPU's very bytes
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(
        os, "fsync", lambda _: None
    )  # thousands of small outputs need not reach the disk


def with_utf8_for_tests(method, encoding_at):
    """A test's own text files are UTF-8 on every system. quantkiln's code must say so itself."""

    def checked(*arguments, **options):
        if len(arguments) <= encoding_at and "encoding" not in options:
            caller = sys._getframe(1).f_globals
            assert caller["__name__"].partition(".")[0] not in OWN_PACKAGES, (
                "this would follow Windows' code page"
            )
            options["encoding"] = "utf-8"
        return method(*arguments, **options)

    return checked


Path.read_text = with_utf8_for_tests(Path.read_text, 1)
Path.write_text = with_utf8_for_tests(partial(Path.write_text, newline=""), 2)


@pytest.fixture
def default_scores():
    """A test that takes this fixture scores as much of the shipped text as a user does."""


@pytest.fixture(autouse=True)
def brief_scores(request, monkeypatch):
    """Hundreds of runs score themselves in passing, and one window of each kind shows that they
    can.
    """
    if "default_scores" not in request.fixturenames:
        monkeypatch.setattr("stages.data.shipped.usual_scored_samples", lambda _: 1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random model that transformers saved.

    Shared: copy it before changing it.
    """
    return cache(
        lambda family="llama", **changes: build_model(
            tmp_path_factory.mktemp(family), family, **changes
        )
    )


@pytest.fixture(scope="session")
def shrunk(tmp_path_factory):
    """Likewise for any model type of transformers, from its default config."""
    return cache(
        lambda model_type, **changes: build_tiny(
            tmp_path_factory.mktemp(model_type), model_type, **changes
        )
    )


@pytest.fixture(scope="session")
def ids_file(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data") / "ids.jsonl")


@pytest.fixture
def docs_files(monkeypatch):
    """The docs' own stages and families, under the names that they give them."""
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("stages.md", "families.md"))
    files = dict(re.findall(r'title="(.+)"\n((?s:.*?))^```', pages, re.MULTILINE))
    for title, text in files.items():
        Path(title).write_text(text)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for title in files:
        sys.modules.pop(Path(title).stem, None)


@pytest.fixture
def data(ids_file):
    return f"data.path={ids_file}", "data.samples=8", "data.seq_len=64"


@pytest.fixture
def scored(ids_file):
    return f"evaluate.path={ids_file}", "evaluate.samples=8", "evaluate.seq_len=64"
