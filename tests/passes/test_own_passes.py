"""A pass of a user's own: what it is shown, its key, and the docs' stage that prunes experts."""

import sys
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import pytest
import torch
from gguf_models import gguf_model, with_drafter
from support import IDS, manifest, pretrained, read_json, refusal, run, succeeds, tensors_of

from stages import Pass
from stages.numerics.gptq import Solver
from stages.numerics.grids import Encoding, Grid
from stages.numerics.rounding import Rounding
from stages.passes.method import Method, Request
from stages.passes.solving import Solving
from stages.passes.statistics import Peaks

WATCHING = """
import json
from dataclasses import dataclass
from pipeline import Stage
from stages import Pass, change_model

@dataclass(frozen=True)
class Sums(Pass):
    power: int

    def forward(self, layer):
        sums = {}

        def add(name, values):
            sums[name] = sums.get(name, 0) + values.abs().pow(self.power).sum()

        layer.run(
            weights=lambda call: add(call.name, call.outputs),
            attention=lambda call: add("v", call.values),
        )
        return sums

    def backward(self, layer):
        rows = []
        layer.run(gradients=lambda call: rows.append(len(call.gradients) * ("o_proj" in call.name)))
        return {"rows": sum(rows)}

@dataclass
class Watch(Stage):
    power: int = 1
    changes_first: bool = False
    epsilon: float = 1e-5

    def run(self, store, ctx):
        if self.changes_first:
            store["model.norm.weight"] = store["model.norm.weight"].map(lambda value: 2 * value)
        change_model(store, rms_norm_eps=self.epsilon)
        layers = ctx.decided(Sums(self.power).plan(store, ctx), [])
        as_floats = [{name: float(value) for name, value in sums.items()} for sums in layers]
        ctx.save("sums.json", json.dumps(as_floats).encode())
"""
WATCH = "recipe=fp8", "+stages.watch={_target_:watching.Watch,needs:[calibrate]}"


@pytest.fixture
def own_code(monkeypatch):
    Path("watching.py").write_text(WATCHING)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("watching", None)


def test_a_pass_is_shown_what_transformers_computes_and_is_cached_by_its_fields(
    own_code, tiny, data
):
    job = *WATCH, f"model.path={tiny()}", *data, "evaluate.enabled=false"
    model, outputs = pretrained(tiny()), {}
    for name in ("mlp.down_proj", "self_attn.v_proj"):
        module = model.get_submodule(f"model.layers.2.{name}")
        module.register_forward_hook(
            lambda _, __, output, name=name: outputs.update({name: output})
        )
    model(IDS)
    for power in (1, 2):
        last = read_json(
            run(*job, f"+stages.watch.power={power}", output=f"out{power}") / "sums.json"
        )[2]
        expected = [float(output.abs().pow(power).sum()) for output in outputs.values()]
        assert [last["v"], last["model.layers.2.mlp.down_proj.weight"]] == pytest.approx(
            expected, rel=1e-4
        )
        assert last["rows"] == IDS.numel() and not manifest(f"out{power}")["reused"]
    assert manifest(run(*job, "+stages.watch.power=2"))["reused"] == {"passes": 6}
    assert not manifest(run(*job, "+stages.watch.epsilon=0.1", output="changed"))["reused"]
    assert "Sums" in succeeds("plan", *job).partition("Costly work")[2]
    assert "before it plans its pass" in refusal(*job, "+stages.watch.changes_first=true")


@dataclass(frozen=True)
class Mine(Pass):
    count: int = 1
    names: tuple = ("a",)
    hidden: float = field(default=0.5, repr=False, compare=False)


def changed(value):
    """Copies that each differ in one field, at any depth."""
    if hasattr(value, "__dataclass_fields__"):
        for name in (each.name for each in fields(value)):
            for other in changed(getattr(value, name)):
                copy = object.__new__(type(value))
                vars(copy).update(vars(value) | {name: other})
                yield copy
    elif isinstance(value, tuple):
        yield (*value, 0)
        for place, item in enumerate(value):
            yield from ((*value[:place], other, *value[place + 1 :]) for other in changed(item))
    else:
        yield not value if isinstance(value, bool) else f"{value}!"


def solving():
    method = Method(*[True] * len(fields(Method)))
    solver = Solver(Rounding(Encoding(Grid("int", 4), (1, 32))))
    return Solving(method, (Request(0, (("a",),), solver),))


@pytest.mark.parametrize(("make", "least"), [(Mine, 4), (Peaks, 3), (solving, 20)])
def test_changing_any_field_changes_the_key(make, least):
    keys = [str(each.key) for each in (make(), *changed(make()))]
    assert len(set(keys)) == len(keys) > least
    assert make().key == make().key


def test_a_field_that_is_no_plain_value_is_refused():
    with pytest.raises(Exception, match="Mine holds a Tensor"):
        _ = replace(Mine(), count=torch.zeros(3)).key


def test_a_field_may_not_hide_the_key(own_code, tiny, data):
    Path("watching.py").write_text(
        WATCHING.replace("    power: int\n", "    power: int\n    key: str = 'o_proj'\n")
    )
    assert "has a field key" in refusal(*WATCH, f"model.path={tiny()}", *data)


def reap_scores(model, layer, count):
    """By transformers' own router and experts."""
    experts, calls = model.get_submodule(f"model.layers.{layer}.mlp.experts"), []
    hook = experts.register_forward_pre_hook(lambda _, given: calls.append(given))
    model(IDS)
    hook.remove()
    ((hidden, chosen, weights),), scores = calls, []
    for expert in range(count):
        tokens, places = (chosen == expert).nonzero().T
        weighted = experts(
            hidden[tokens], chosen[tokens, places, None], weights[tokens, places, None]
        )
        scores.append(float(weighted.norm(dim=-1).mean()) if len(tokens) else 0)
    return torch.tensor(scores)


@pytest.mark.parametrize(("name", "groups"), [("deepseek_v3", 2), ("qwen3_5_moe", 1)])
@pytest.mark.quick("deepseek_v3-2")
def test_the_docs_stage_prunes_the_lowest_experts_of_each_group(docs_files, data, name, groups):
    sizes = {"num_nextn_predict_layers": 1, "topk_group": 1} if groups > 1 else {"num_experts": 8}
    source = with_drafter(gguf_model(name, **sizes))
    whole = pretrained(source)
    job = "recipe=reaped.yaml", f"model.path={source}", *data, "evaluate.enabled=false"
    output = run(*job, "export=hf", "quant=none")
    pruned, info = type(whole).from_pretrained(output, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    best = reap_scores(whole, 1, 8).view(groups, -1).topk(6 // groups).indices.sort().values
    kept = (best + torch.arange(0, 8, 8 // groups)[:, None]).flatten()
    for key, value in pruned.model.layers[1].mlp.state_dict().items():
        original = whole.model.layers[1].mlp.state_dict()[key]
        assert torch.equal(value, original if "shared" in key else original[kept]), key
    tensors = tensors_of(output / "model.safetensors")
    drafting = "model.layers.2." if groups > 1 else "mtp.layers.0."
    for key in (key for key in tensors if key.startswith("model.layers.1.")):
        assert torch.equal(tensors[key], tensors[key.replace("model.layers.1.", drafting)])
    succeeds("package", output, "upload", "--license", "mit")
    assert "pruned to 6 of 8 experts" in Path("upload/README.md").read_text()
