"""Each part of the method in docs/solver.md, on a model where it decides the result. transformers
is the judge.
"""

from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from support import IDS, VOCAB, copied, edit_tensors, opened, pretrained, relative, run, write_ids

HIDDEN = 64
SMALL = {
    "num_hidden_layers": 1, "hidden_size": HIDDEN, "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2, "embedding_multiplier": 1.0, "residual_multiplier": 0.4,
}  # fmt: skip
EMBEDDING, ROUTER = "model.embed_tokens.weight", "router.layer.weight"
QKV, OUT, GATE_UP, DOWN = STEPS = "*.[qkv]_proj", "*.o_proj", "*.[gu]*_proj", "*.down_proj"
# The attention's output, at 2 bits, makes an error. The MLP, at 8 bits and hardly damped, is free
# to undo it.
REPAIR = "quant.bits=8", f"quant.rules=[{{match:'{OUT}',bits:2}}]", "quant.damping=1e-4"
dense_and_experts = pytest.mark.parametrize("family", ["granite", "granitemoe"])


def craft(tiny, family, factors, **changes):
    """Writes ./model: embeddings of one length, then each factor on the tensors whose names end in
    its key.
    """

    def change(tensors):
        tensors[EMBEDDING] = torch.nn.functional.rms_norm(tensors[EMBEDDING], [HIDDEN])
        for ending, factor in factors.items():
            matched = [
                tensor.mul_(factor) for name, tensor in tensors.items() if name.endswith(ending)
            ]
            assert matched, ending

    edit_tensors(copied(tiny(family, **SMALL | changes)) / "model.safetensors", change)


def solved(ids, steps, *options, without=(), caution=False):
    """The weights of ./model after calibration on `ids`.

    Other steps stay float. Caution would blur each part.
    """
    without = without if caution else ["caution", *without]
    out = run(
        "recipe=gptq",
        "model.path=model",
        "export=compressed_tensors",
        f"data.path={write_ids(Path('ids.jsonl'), ids)}",
        f"data.samples={len(ids)}",
        f"data.seq_len={ids.shape[1]}",
        "data.shuffle=false",
        "evaluate.enabled=false",
        "quant.group_size=null",
        f"quant.exclude={[step for step in STEPS if step not in steps]}",
        f"quant.without={[] if 'quant.effort=round' in options else ['bfloat16', *without]}",
        *options,
        output=f"out{len(list(Path().glob('out*')))}",
    )
    return {name.removesuffix(".weight"): entry.read() for name, entry in opened(out).items()}


def judged(ids, weights, steps=STEPS):
    """The MLP's output, the stream after it and the experts' call, with these steps taken from
    `weights`.
    """
    model, seen = pretrained("model"), {}
    layer = model.model.layers[0]
    mlp = getattr(layer, "block_sparse_moe", None) or layer.mlp
    for name, weight in weights.items():
        if any(fnmatchcase(name, step) for step in steps):
            place = (
                expert_weight(mlp.experts, name)
                if ".experts." in name
                else model.get_submodule(name).weight
            )
            place.copy_(weight)
    mlp.register_forward_hook(lambda _, __, output: seen.update(mlp=output))
    layer.register_forward_hook(lambda _, __, output: seen.update(stream=output))
    if hasattr(mlp, "experts"):
        mlp.experts.register_forward_pre_hook(
            lambda experts, inputs: seen.update(experts=(experts, inputs))
        )
    model(ids)
    return seen


def expert_weight(experts, name):
    *_, number, role = name.split(".")
    gate, up = experts.gate_up_proj[int(number)].chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj[int(number)]}[role]


def error(where, ids, weights, steps=STEPS, before=()):
    """Against the model that has only the steps `before` quantized."""
    return relative(
        judged(ids, weights, [*before, *steps])[where], judged(ids, weights, before)[where]
    )


def test_search_clips_large_weights_whose_inputs_hardly_count(tiny):
    faint = torch.arange(HIDDEN) < 4
    large = dict.fromkeys(["gate_proj.weight", "up_proj.weight"], torch.where(faint, 6, 1))
    craft(
        tiny, "granite", large | {"post_attention_layernorm.weight": torch.where(faint, 0.001, 1)}
    )
    searched, covering = (
        error(
            "mlp", IDS, solved(IDS, [GATE_UP], "quant.bits=3", "quant.effort=fast", without=without)
        )
        for without in ([], ["search"])
    )
    assert searched < 0.75 * covering


def test_guard_keeps_a_starved_layer_near_plain_rounding_on_unseen_tokens(tiny):
    craft(tiny, "granite", {})
    few = torch.arange(128).view(4, -1)
    solver = "quant.effort=fast", "quant.damping=1e-4"
    guarded, unguarded, rounded = (
        error("mlp", IDS % 128 + 128, solved(few, [DOWN], *options, without=without))
        for options, without in [
            (solver, ["search"]),
            (solver, ["search", "guard"]),
            (["quant.effort=round"], []),
        ]
    )
    assert guarded < 1.3 * rounded and guarded < 0.7 * unguarded


@pytest.mark.parametrize("effort", ["fast", "full"])
def test_caution_keeps_the_error_small_on_tokens_that_an_ample_but_narrow_text_lacks(tiny, effort):
    craft(tiny, "granite", {})
    narrow, options = (
        torch.arange(32).repeat(64, 4),
        (f"quant.effort={effort}", "quant.damping=1e-4"),
    )
    cautious, bold = (
        error(
            "mlp",
            IDS % 128 + 128,
            solved(narrow, [GATE_UP], *options, without=["guard"], caution=each),
        )
        for each in (True, False)
    )
    assert cautious < 0.9 * bold


def test_guard_costs_little_where_tokens_are_ample(tiny):
    craft(tiny, "granite", {})
    ids = torch.randint(VOCAB, (36, 128), generator=torch.Generator().manual_seed(0))
    guarded, unguarded = (
        error("mlp", ids[32:], solved(ids[:32], [GATE_UP], "quant.effort=fast", without=without))
        for without in ([], ["guard"])
    )
    assert guarded < 1.05 * unguarded


def test_emphasis_keeps_the_keys_and_values_of_the_token_that_begins_each_text(tiny):
    craft(tiny, "granite", {})
    ids = torch.randint(1, VOCAB, (8, 256), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = 0
    layer = pretrained("model").model.layers[0]
    first = layer.input_layernorm(opened("model")[EMBEDDING].read()[0].float())
    stressed, even = (
        relative(
            weights["model.layers.0.self_attn.v_proj"] @ first,
            layer.self_attn.v_proj.weight @ first,
        )
        for weights in (
            solved(ids, [QKV], "quant.effort=fast", without=without)
            for without in ([], ["emphasis"])
        )
    )
    assert stressed < 0.5 * even


def test_openings_serve_first_tokens_that_no_sample_begins_with(tiny):
    craft(tiny, "granitemoe", {"o_proj.weight": 8}, intermediate_size=64)
    narrow, firsts = torch.arange(200, 208).repeat(4, 16), torch.arange(16)[:, None]
    narrow[:, 0] = torch.arange(200, 204)
    opening, plain = (
        error("stream", firsts, solved(narrow, STEPS, without=without))
        for without in ([], ["openings"])
    )
    assert opening < 0.9 * plain


def test_no_openings_are_added_where_every_sample_begins_alike(tiny):
    craft(tiny, "granitemoe", {}, intermediate_size=64)
    own, plain = (
        solved(torch.arange(64).repeat(4, 1), [QKV], without=without)
        for without in ([], ["openings"])
    )
    assert all(torch.equal(weight, plain[name]) for name, weight in own.items())


@dense_and_experts
def test_emphasis_moves_the_error_of_what_writes_to_the_stream_off_short_tokens(tiny, family):
    craft(tiny, family, {EMBEDDING: torch.where(torch.arange(VOCAB) < 8, 1, 100)[:, None]})
    ids = torch.arange(256)[:, None]  # a token to a sample, so that attention does not mix them
    both = [
        solved(ids, STEPS[1:], "quant.effort=fast", without=["guard", *without])
        for without in ([], ["emphasis"])
    ]
    for step, before in [(OUT, []), (DOWN, [OUT, GATE_UP])]:
        emphasized, even = (error("stream", ids[:8], weights, [step], before) for weights in both)
        assert emphasized < 0.5 * even, step


def test_a_token_whose_embedding_is_next_to_zero_does_not_take_all_the_emphasis(tiny):
    craft(tiny, "granite", {EMBEDDING: torch.where(torch.arange(VOCAB) < 2, 1e-9, 1)[:, None]})
    ids = torch.randint(2, VOCAB, (8, 128), generator=torch.Generator().manual_seed(0))
    with_it = ids.clone()
    with_it[:, 64] = 1
    spoilt, clean = (
        error("stream", ids, solved(seen, [OUT], "quant.effort=fast")) for seen in (with_it, ids)
    )
    assert spoilt < 1.2 * clean


def test_an_expert_serves_the_tokens_that_the_router_weights_most(tiny):
    # Every expert gets every token, and a sharp router gives most of them next to no weight.
    craft(
        tiny,
        "granitemoe",
        {ROUTER: 100},
        num_local_experts=8,
        num_experts_per_tok=8,
        intermediate_size=64,
    )
    ids = torch.arange(128)[:, None]
    both = [
        solved(ids, [GATE_UP, DOWN], "quant.effort=fast", without=["guard", *without])
        for without in ([], ["emphasis"])
    ]
    for step, before in [(GATE_UP, []), (DOWN, [GATE_UP])]:
        weighted, even = (error("mlp", ids, weights, [step], before) for weights in both)
        assert weighted < 0.6 * even, step


@dense_and_experts
@pytest.mark.parametrize(("step", "tokens"), [(GATE_UP, 48), (DOWN, 192)], ids=["gate_up", "down"])
def test_drift_aims_at_the_float_layers_output(tiny, family, step, tokens):
    # The step is the first with more inputs than there are tokens. A flat router keeps the routing
    # the same.
    craft(tiny, family, {"o_proj.weight": 64} | ({ROUTER: 0} if family == "granitemoe" else {}))
    ids = torch.arange(tokens).repeat(4, 1)
    weights = solved(ids, STEPS[1:], *REPAIR, without=["guard", "residual"])
    corrected, passed_on = (
        error("mlp", ids[:1], weights, steps) for steps in (STEPS[: STEPS.index(step) + 1], [OUT])
    )
    assert corrected < 0.2 * passed_on


def test_residual_closes_the_gap_between_the_streams(tiny):
    # Any other residual_multiplier than the model's would leave a part of it.
    craft(tiny, "granite", {"o_proj.weight": 8})
    ids = torch.arange(48).repeat(4, 1)
    weights = solved(ids, STEPS[1:], *REPAIR, without=["guard"])
    left, gap = (error("stream", ids[:1], weights, steps) for steps in (STEPS, [OUT]))
    assert left < 0.05 * gap


def test_experts_close_the_gap_in_shares_that_follow_their_router_weights(tiny):
    # The float experts add next to nothing, so what a solved one adds is its share.
    craft(tiny, "granitemoe", {"o_proj.weight": 8, ROUTER: 4, "output_linear.weight": 0.001})
    ids = torch.arange(48).repeat(4, 1)
    weights = solved(ids, STEPS[1:], *REPAIR, without=["guard"])
    left, gap = (error("stream", ids[:1], weights, steps) for steps in (STEPS, [OUT]))
    seen = judged(ids[:1], weights)
    experts, (inputs, chosen, routed) = seen["experts"]
    first = experts(inputs, chosen[:, :1], torch.ones(len(inputs), 1))
    share = routed[:, :1] / routed.square().sum(1, keepdim=True)
    assert left < 0.05 * gap
    assert relative(first, share * seen["mlp"][0]) < 0.02


def test_tokens_with_large_gradients_get_the_smaller_errors(tiny):
    # A short stream is magnified by the last norm, so an error in it moves the predictions most.
    craft(tiny, "granite", {EMBEDDING: torch.where(torch.arange(VOCAB) < 8, 1, 100)[:, None]})
    ids, off = torch.arange(256)[:, None], ["guard", "emphasis", "rows"]
    weighted, even = (
        error(
            "stream",
            ids[:8],
            solved(ids, [DOWN], "quant.effort=best", "quant.rotate=none", without=without),
        )
        for without in (off, [*off, "tokens"])
    )
    assert weighted < 0.7 * even
