import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import SHARED, needs_shared

from pipeline import Entry
from stages.formats.trtllm.layouts import interleaves, lay_out, read_out
from stages.numerics.grids import Encoding, Grid
from stages.numerics.packing import pack_words, unpack_words
from stages.numerics.tensorrt_rounding import rounded_like_tensorrt


@given(
    bits=st.integers(2, 8),
    rows=st.integers(1, 3),
    count=st.integers(1, 100),
    seed=st.integers(0, 999),
)
def test_words_are_one_little_endian_bit_stream(bits, rows, count, seed):
    values = torch.randint(
        2**bits, (rows, count), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8
    )
    words = pack_words(values, bits)
    for row, packed in zip(values.tolist(), words.tolist(), strict=True):
        stream = sum(value << index * bits for index, value in enumerate(row))
        assert [word % 2**32 for word in packed] == [
            stream >> 32 * n & 2**32 - 1 for n in range(-(-count * bits // 32))
        ]
    assert torch.equal(unpack_words(words, bits, count), values)


@needs_shared
@pytest.mark.parametrize("bits", [4, 8])
class TestAgainstTensorRtLlm:
    @pytest.fixture
    def golden(self):
        return load_file(SHARED / "golden/mixed_gemm_golden.safetensors")

    @pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm120"])
    @pytest.mark.parametrize("form", ["2d", "3d"])
    def test_kernel_layouts(self, golden, bits, arch, form):
        codes, expected = (golden[f"int{bits}.{form}.{part}"] for part in ("q", arch))
        interleaved = interleaves(arch, experts=form == "3d")
        for matrix, stream in zip(
            codes.view(-1, 128, 64), expected.view(-1, 128, 8 * bits), strict=True
        ):
            assert torch.equal(lay_out(matrix.T, bits, interleaved), stream)
            assert torch.equal(read_out(stream, bits, interleaved), matrix.T)

    def test_arithmetic_with_ties_and_a_zero_channel(self, golden, bits):
        weight = rounded_like_tensorrt(Entry.of(golden["quant.w"].T), Encoding(Grid("int", bits)))
        assert torch.equal(weight.parts["codes"].read().T, golden[f"quant.int{bits}.q"])
        assert torch.equal(
            weight.parts["scales"].read().flatten(), golden[f"quant.int{bits}.scale"].half().float()
        )
