"""What is known of a family stands in its own module."""

import re

import pytest
from support import ROOT

from stages.families import built_in
from stages.models.family import Family, Vision


@pytest.mark.parametrize(
    ("name", "module"), [("gemma.?4", "gemma4"), ("qwen.?3.?5", "qwen3_5"), ("gpt.?oss", "gpt_oss")]
)
def test_a_family_is_named_in_one_source_file_besides_the_engines(name, module):
    sources = (
        path
        for package in ("pipeline", "stages", "quantkiln")
        for path in (ROOT / package).rglob("*.py")
    )
    naming = [
        path
        for path in sources
        if path.parent.name != "engines" and re.search(name, path.read_text(), re.I)
    ]
    assert naming == [ROOT / "stages/families" / f"{module}.py"]


@pytest.mark.parametrize("kind", [Family, Vision])
def test_no_two_claim_one_model_type(kind):
    claimed = [model_type for known in built_in(kind) for model_type in known.model_types]
    assert len(claimed) == len(set(claimed)) > 5
