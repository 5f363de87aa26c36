"""What the best effort adds: gradients against autograd through transformers, and the solver that
uses them.
"""

from pathlib import Path

import pytest
import torch
from support import IDS, manifest, opened, pretrained, relative, run, succeeds, write_ids

from pipeline.plan import make_plan
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from stages.models.model import model_of
from stages.numerics.row_stages import in_row_stages


def test_gradients_have_the_moments_that_the_whole_model_gives(tiny):
    """The reference draws labels from the predictions, so both sides are estimates of one
    curvature.
    """
    folder = tiny("granite", num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    words = [
        "recipe=gptq",
        "quant.group_size=32",
        "quant.effort=best",
        "quant.rotate=none",
        f"model.path={folder}",
    ]
    data = (
        f"data.path={write_ids(Path('ids.jsonl'), IDS.repeat(16, 1))}",
        "data.samples=128",
        "data.seq_len=64",
    )
    plan = make_plan(compose(parse([*words, *data])).job)
    known = next(work for work in plan.work if work.label == "sensitivity").result()
    model, generator = pretrained(folder).requires_grad_(True), torch.Generator().manual_seed(0)
    names = [
        "model.layers.0.self_attn.o_proj",
        "model.layers.1.mlp.down_proj",
        "lm_head",
        "model.embed_tokens",
    ]
    seen = {}
    for name in names:
        model.get_submodule(name).register_forward_hook(
            lambda _, x, y, name=name: seen.update({name: (x[0], y)})
        )
    scores = model(IDS).logits.log_softmax(-1).flatten(0, 1)
    expected = dict.fromkeys(names, 0)
    for _ in range(16):
        loss = scores.gather(1, torch.multinomial(scores.exp(), 1, generator=generator)).sum()
        for name, gradients in zip(
            names,
            torch.autograd.grad(loss, [seen[n][1] for n in names], retain_graph=True),
            strict=True,
        ):
            inputs = seen[name][0]
            weighted = (
                gradients * (1 if name == names[-1] else inputs.norm(dim=-1, keepdim=True))
            ).flatten(0, 1)
            expected[name] += weighted.T @ weighted / 16 / IDS.numel()
    found = {name: entry for part in known.parts.values() for name, entry in part.tensors.items()}
    for name in names[:2]:
        assert relative(found[f"{name}.outputs"].read()[0], expected[name].detach()) < 0.25
    for name in names:
        total = found[f"{name}.outputs"].read().diagonal(dim1=1, dim2=2).sum()
        assert float(total) == pytest.approx(float(expected[name].detach().trace()), rel=0.1)


def test_experts_share_the_gradients_of_what_they_all_write_to(tiny, data):
    words = (
        "recipe=gptq",
        "quant.effort=best",
        "quant.rotate=none",
        f"model.path={tiny('granitemoe')}",
    )
    known = next(
        work
        for work in make_plan(compose(parse([*words, *data])).job).work
        if work.label == "sensitivity"
    )
    table = model_of(opened(tiny("granitemoe"))).table
    down, up = (
        [known.result().output_moments(info) for info in table.by_part[0, part][:2]]
        for part in ("down", "up")
    )
    assert torch.equal(*down) and down[0].shape[1] == table.sizes.hidden and not torch.equal(*up)


def test_later_rows_make_up_for_earlier_ones():
    generator = torch.Generator().manual_seed(0)
    weights, directions = (
        torch.randn(2, 40, 96, generator=generator) * 4,
        torch.randn(2, 2, 48, 6, generator=generator),
    )
    moments = directions @ directions.mT

    def cost(levels):
        errors = (levels - weights).unflatten(2, (2, 48))
        return torch.einsum("bkri,brij,bkrj->", errors, moments, errors)

    levels, _ = in_row_stages(
        weights, torch.ones_like(weights), moments, lambda aims, steps: (aims.round(), steps)
    )
    assert torch.equal(levels, levels.round())
    assert cost(levels) < 0.5 * cost(weights.round())


@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
@pytest.mark.quick("qwen2")
def test_best_is_ahead_of_full_and_verifies(tiny, data, scored, family):
    model = tiny(family, num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    job = "recipe=gptq", "quant.group_size=32", f"model.path={model}", *data, *scored
    full, best = run(*job, output="full"), run(*job, "quant.effort=best", "quant.without=[caution]")
    assert manifest(best)["metrics"]["kl"] < 0.95 * manifest(full)["metrics"]["kl"]
    succeeds("verify", best, "--against", model)


def test_best_has_negative_scales_only_under_four_bits(tiny, data):
    model = tiny("qwen2", num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    job = (
        "recipe=gptq",
        "quant.group_size=32",
        "quant.effort=best",
        "quant.bits=3",
        f"model.path={model}",
        *data,
    )
    store = opened(
        run(*job, "export=compressed_tensors", "quant.rules=[{match:*down_proj,bits:4}]")
    )
    lowest = [
        store[f"model.layers.0.mlp.{name}_proj.weight"].parts["scales"].read().min()
        for name in ("up", "down")
    ]
    assert lowest[0] < 0 < lowest[1]
