import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Entry, UserError
from stages.models.fused_scales import with_one_scale
from stages.numerics.grids import FP4, FP8, Encoding, Grid
from stages.numerics.lazy_rounding import rounded
from stages.numerics.quantized import fuse
from stages.numerics.rounding import Rounding, storable

ENCODINGS = [
    Encoding(Grid("int", 4), (1, 32)),
    Encoding(Grid("int", 3, symmetric=False), (1, 64)),
    Encoding(Grid("int", 8)),
    Encoding(FP8, (0, 0)),
    Encoding(FP8, (32, 32)),
    Encoding(FP4, (1, 16), "e4m3"),
    Encoding(FP4, (1, 32), "e8m0"),
]


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def quantized(weight, encoding, search=False):
    return rounded([Entry.of(weight)], Rounding(encoding, search))[0]


@given(
    encoding=st.sampled_from(ENCODINGS),
    axis=st.integers(0, 1),
    ranks=st.sampled_from([2, 4]),
    seed=st.integers(0, 99),
)
def test_a_ranks_slice_dequantizes_to_the_slice_of_the_whole(encoding, axis, ranks, seed):
    weight = quantized(noise(seed, 128, 256), encoding)
    length = weight.shape[axis] // ranks
    shares = [weight.narrow(axis, rank * length, length) for rank in range(ranks)]
    assert torch.equal(torch.cat([share.read() for share in shares], axis), weight.read())
    if axis == 0:
        assert torch.equal(fuse(shares, "shares").read(), weight.read())


def test_a_cut_through_groups_is_refused():
    with pytest.raises(UserError, match="inside a block"):
        quantized(noise(0, 8, 256), ENCODINGS[0]).narrow(1, 48, 48)


@given(bits=st.sampled_from([2, 3, 4, 8]), floor=st.floats(0, 5), seed=st.integers(0, 99))
def test_an_all_positive_group_has_a_zero_point_that_v1_can_store(bits, floor, seed):
    values, grid = noise(seed, 4, 64).abs() + floor, Grid("int", bits, symmetric=False)
    weight = quantized(values, Encoding(grid, (1, 64)))
    assert (weight.parts["zeros"].read() > grid.low).all()
    assert (
        (weight.read() - values).abs() <= 0.5 * weight.parts["scales"].read() + values / 128
    ).all()


@given(st.floats(0, 6e4))
def test_portable_scales_are_exact_in_both_half_types(value):
    scale = storable(torch.tensor(value), "portable")
    assert scale > 0 and scale == scale.half() == scale.bfloat16()


def test_fp4_rounds_to_the_nearest_level_and_ties_to_the_even_code():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, 9.0, -0.3, -2.6])
    assert FP4.decode(FP4.encode_(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 6, -0.5, -3]


@pytest.mark.parametrize("encoding", [ENCODINGS[index] for index in (0, 1, 5, 6)], ids=str)
def test_the_search_lowers_the_error(encoding):
    values = noise(0, 64, 256)
    plain, searched = (
        (quantized(values, encoding, search).read() - values).norm() for search in (False, True)
    )
    assert searched < plain


def test_fused_members_with_different_scales_are_rounded_again_to_the_largest():
    small, large = (
        quantized(noise(0, 16, 64) * factor, Encoding(FP8, (0, 0))) for factor in (0.3, 1)
    )
    scale = large.parts["scales"].read()
    again, kept = with_one_scale([small, large])
    assert torch.equal(again.read(), (small.read() / scale).to(torch.float8_e4m3fn).float() * scale)
    assert torch.equal(kept.read(), large.read()) and not torch.equal(again.read(), small.read())


def test_fp8_saturates():
    assert FP8.decode(FP8.encode_(torch.tensor([1e4, 465, -1e30]))).tolist() == [448, 448, -448]
