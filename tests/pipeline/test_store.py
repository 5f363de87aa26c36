import weakref
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from pipeline import Entry, Store, UserError
from pipeline.digest import file_digest
from pipeline.entry import concat, stack
from pipeline.pull import pull
from pipeline.store import merge
from pipeline.tensorfile import TensorWriter, open_tensors, safetensors_container
from stages.models.provenance import Provenance

DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.int64]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 5), max_size=3)), max_size=6
    )
)
def test_the_safetensors_library_reads_what_we_stream(forms):
    tensors = {
        f"t{n}": (torch.arange(torch.Size(s).numel()) + n).view(s).to(dtype)
        for n, (dtype, s) in enumerate(forms)
    }
    path = Path("file.safetensors")
    path.unlink(missing_ok=True)
    container = safetensors_container({name: Entry.of(tensor) for name, tensor in tensors.items()})
    with closing(TensorWriter(path, container)) as writer:
        for name, tensor in tensors.items():
            for piece in tensor.flatten().split(3):
                writer.append(name, piece)
        assert writer.finish() == file_digest(path)
    for found in (
        load_file(path),
        {name: entry.read() for name, entry in open_tensors(path).items()},
    ):
        assert found.keys() == tensors.keys()
        assert all(
            found[n].dtype == t.dtype and torch.equal(found[n].float(), t.float())
            for n, t in tensors.items()
        )


@pytest.mark.parametrize("workers", [1, 3])
def test_a_shared_input_is_computed_once_and_let_go_after_its_last_use(workers):
    made = []

    def compute():
        made.append(weakref.ref(value := torch.ones(4)))
        return value

    source = Entry([4], torch.float32, compute)
    values = pull([source.map(lambda value, n=n: value * n) for n in range(5)], workers)
    assert [float(next(values)[0]) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert len(made) == 1 and made[0]() is None


def test_a_cut_of_joined_parts_reads_only_those_it_needs():
    unreadable = Entry([2], torch.int64, lambda: pytest.fail("read"))
    assert concat([unreadable, Entry.of(torch.arange(4)), unreadable]).narrow(
        0, 3, 2
    ).read().tolist() == [1, 2]


def test_a_broken_promise_is_named():
    with pytest.raises(UserError, match=r"promised torch.float32 \[4\] and made torch.float16"):
        Entry.of(torch.ones(4)).map(torch.Tensor.half).read()


def test_branches_merge_unless_they_change_the_same_name():
    a, b, c = (Entry.of(torch.ones(n)) for n in range(3))
    base = Store({"x": a, "y": a})
    assert merge(base, [Store({"x": b, "y": a}), Store({"x": a, "z": c})]) == {"x": b, "z": c}
    with pytest.raises(UserError, match="both change x"):
        merge(base, [Store({"x": b}), Store({"x": c})])


@given(
    st.integers(0, 1),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=8),
)
def test_any_cuts_of_one_entry_are_those_of_its_tensor(axis, ends):
    tensor = torch.arange(144).view(12, 12)
    whole, spans = Entry.of(tensor), [(min(each), max(each) - min(each)) for each in ends]
    for value, span in zip(pull([whole.narrow(axis, *span) for span in spans]), spans, strict=True):
        assert torch.equal(value, tensor.narrow(axis, *span))


def test_the_shares_of_all_ranks_are_copied_in_one_call():
    whole = Entry.of(torch.arange(64).view(4, 16))
    with torch.profiler.profile() as profile:
        shares = list(pull([whole.narrow(1, 2 * rank, 2) for rank in range(8)]))
    assert torch.equal(torch.cat(shares, 1), whole.read())
    assert sum(event.cpu_parent is None for event in profile.events()) == 1


@pytest.mark.parametrize(("join", "plain"), [(concat, torch.cat), (stack, torch.stack)])
def test_parts_of_two_dtypes_are_joined_in_the_wider(join, plain):
    parts = [torch.tensor([1.5, 2]).bfloat16(), torch.tensor([1 + 2**-20, 3])]
    joined = join(list(map(Entry.of, parts)))
    assert {piece.dtype for piece in (joined, *joined.pieces())} == {torch.float32}
    assert torch.equal(joined.read(), plain(parts))


def test_parts_without_a_common_dtype_are_refused():
    with pytest.raises(UserError, match="cannot be joined"):
        concat([Entry.of(torch.ones(2)), Entry.of(torch.ones(2).to(torch.float8_e4m3fn))])


def test_a_share_of_a_large_entry_copies_no_other():
    whole, seen = torch.zeros(2048, 2048), []
    Entry.of(whole).narrow(1, 0, 256).map(
        lambda share: seen.append(share.data_ptr()) or share
    ).read()
    assert seen == [whole.data_ptr()]


def test_a_fact_that_one_branch_removes_and_another_changes_is_refused():
    base = Store({}, {"provenance": Provenance()})
    changed = Store({}, {"provenance": Provenance(smoothed=True)})
    with pytest.raises(UserError, match="Two branches"):
        merge(base, [Store({}, {}), changed])


def test_a_rounded_branch_stays_known_as_rounded_in_either_order():
    base, rounded, smoothed = Provenance(), Provenance(solved=False), Provenance(smoothed=True)
    assert rounded.merged(smoothed, base) == smoothed.merged(rounded, base)
    assert rounded.merged(smoothed, base).solved is False
