from collections import Counter

import pytest
import torch
from support import opened, pretrained

from stages.runtime.calls import Watchers
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.partial_run import PartialRun
from stages.runtime.runner import Runner
from stages.runtime.trace import steps_of, works_in_place

IDS = torch.arange(3, 35).view(2, 16)


@pytest.mark.parametrize(
    ("model_type", "feeders"),
    [
        ("llama", ["input_layernorm", "post_attention_layernorm"]),
        ("cohere", []),
    ],  # Cohere's blocks share one norm
)
def test_step_by_step_a_layer_gives_its_output_and_repeats_no_product(shrunk, model_type, feeders):
    runner = Runner(opened(shrunk(model_type)), MemoryBudget(1e9, None, torch.device("cpu")))
    layer, calls = runner.layer(0), Counter()
    steps = steps_of(layer, runner.probe)
    layer.works_in_place = works_in_place(layer, runner.probe)
    assert not layer.works_in_place
    assert [
        block.feeder for step in steps for block in step.blocks.values() if block.feeder
    ] == feeders

    def counted(name, forward):
        return lambda *arguments: calls.update([name]) or forward(*arguments)

    for name in feeders:
        norm = layer.module.get_submodule(name)
        norm.forward = counted(name, norm.forward)
    layer.watchers = Watchers(
        weights=lambda call: calls.update([call.name] if call.info.is_linear else [])
    )
    partial_run = PartialRun(layer, runner.embed({0: IDS}), steps)
    for step in steps:
        partial_run.arguments_of(step, 0)
    expected = pretrained(shrunk(model_type))(IDS, output_hidden_states=True).hidden_states[1]
    assert torch.allclose(partial_run.finish(0), expected, atol=1e-4)
    assert [calls.pop(name) for name in feeders] == [2] * len(
        feeders
    )  # once for each step of its own block
    assert list(calls.values()) == [1] * 7


@pytest.mark.parametrize("overwritten", ["input", "attention"])
def test_a_layer_that_works_in_place_leaves_what_is_kept_alone(shrunk, overwritten):
    runner = Runner(opened(shrunk("llama")), MemoryBudget(1e9, None, torch.device("cpu")))
    layer, inputs = runner.layer(0), runner.embed({0: IDS})

    def forward(hidden, **named):
        attended = layer.module.self_attn(layer.module.input_layernorm(hidden), **named)[0]
        hidden = hidden.add_(attended) if overwritten == "input" else attended.add_(hidden)
        return hidden + layer.module.mlp(layer.module.post_attention_layernorm(hidden))

    layer.module.forward = forward
    steps = steps_of(layer, runner.probe)
    layer.works_in_place, partial_run = (
        works_in_place(layer, runner.probe),
        PartialRun(layer, inputs, steps),
    )
    for step in steps:
        partial_run.arguments_of(step, 0)
    expected = pretrained(shrunk("llama"))(IDS, output_hidden_states=True).hidden_states[1]
    assert torch.allclose(partial_run.finish(0), expected, atol=1e-4)
