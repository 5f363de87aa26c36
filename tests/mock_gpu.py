"""A stand-in for a GPU.

Its tensors are the CPU's, but say that they are on CUDA or MPS, and do not mix with others.

It shows a tensor on the wrong side, each wait for the device, and the memory that tensors take. As
MPS, it refuses float64 and float8, and each operation that torch's list of functions has no kernel
for there. It says nothing of a GPU's own kernels or of speed. Operations are watched in the calling
thread only, and a raw pointer into a tensor is not guarded.
"""

import re
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

import pytest
import torch
import yaml
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.peers import Peers
from stages.runtime.lazy_weight import LazyWeight
from stages.runtime.runner import Runner

CUDA = torch.device(
    "cuda", 99
)  # no real one, so that nothing which is cached by device is shared with it
MPS = torch.device("mps", 99)
CPU, PLAIN = torch.device("cpu"), torch._C.TensorBase
WAITING = {
    "_local_scalar_dense", "equal", "nonzero", "_unique2", "unique_consecutive",
    "_linalg_check_errors", "bincount",
    "masked_select",
}  # fmt: skip
waits = Counter()  # by the function of ours that waited. A copy in either direction is one, too.


class StandIn:
    device = CUDA


@cache
def operations_on_mps():
    """From the list that the installed torch was built from. A composite is run as its parts."""
    source = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    functions = {
        each["func"].partition("(")[0]: each
        for each in yaml.load(source.read_bytes(), yaml.CSafeLoader)
    }

    def has_kernel(function):
        if "structured_delegate" in function:
            return has_kernel(functions[function["structured_delegate"]])
        backends = ",".join(
            function.get("dispatch", () if "ufunc_inner_loop" in function else ["Composite"])
        )
        return any(re.fullmatch("MPS|Composite.*", each.strip()) for each in backends.split(","))

    # torch chooses attention's kernel by the real device, which here is the CPU.
    return {
        f"aten::{name}"
        for name, function in functions.items()
        if has_kernel(function) or "_for_cpu" in name
    }


def is_there(value):
    return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "on_gpu", False)


class Memory:
    """The bytes of the tensors that are on the stand-in.

    A real GPU's libraries and its allocator take more.
    """

    def __init__(self):
        self.sizes = {}
        self.used = self.peak = 0

    def note(self, storage, size):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, lambda: self._add(-self.sizes.pop(key)))
        self._add(size - self.sizes.get(key, 0))
        self.sizes[key] = size

    def _add(self, count):
        self.used += count
        self.peak = max(self.peak, self.used)


memory = Memory()


def placed(tensor, on_gpu=True):
    if on_gpu and StandIn.device == MPS and re.search("float64|float8", str(tensor.dtype)):
        raise TypeError(f"MPS has no {tensor.dtype}")
    storage = tensor.untyped_storage()
    storage.on_gpu = on_gpu
    memory.note(storage, storage.nbytes() if on_gpu and not isinstance(tensor, LazyWeight) else 0)
    return tensor


def names_gpu(device):
    return device is not None and torch.device(device).type in ("cuda", "mps")


def wait():
    if threading.current_thread() is threading.main_thread():
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
        waits[next((code.co_qualname for code in codes if "/stages/" in code.co_filename), "")] += 1


class Factories(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_gpu = names_gpu(kwargs.get("device")) and function is not torch._C._nn._parse_to
        if on_gpu and function is torch.as_tensor:
            return function(*args, **kwargs | {"device": None}).to(StandIn.device)
        if function is torch.nn.functional.one_hot and is_there(
            args[0]
        ):  # it makes its zeros out of our sight
            return placed(function(placed(args[0].clone(), False), *args[1:], **kwargs))
        if (
            function is scaled_dot_product_attention
            and kwargs.get("is_causal")
            and is_there(args[0])
        ):  # and its mask
            causal = torch.ones(args[0].shape[-2], args[1].shape[-2], dtype=torch.bool).tril()
            kwargs = kwargs | {"is_causal": False, "attn_mask": placed(causal)}
        result = function(*args, **kwargs | {"device": CPU} if on_gpu else kwargs)
        if function is PLAIN.new_tensor and "device" not in kwargs:
            on_gpu = is_there(args[0])
        if on_gpu and function in (torch.tensor, PLAIN.new_tensor):
            wait()
        return placed(result) if on_gpu and isinstance(result, torch.Tensor) else result


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if LazyWeight in types:
            return NotImplemented
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not any(map(is_there, tensors)):
            return function(*args, **kwargs)
        if (
            StandIn.device == MPS
            and function.namespace == "aten"
            and function.name() not in operations_on_mps()
        ):
            raise NotImplementedError(f"MPS has no {function.name()}")
        if any(each.ndim and not is_there(each) for each in tensors) or function._schema.is_mutable:
            self.check_sides(name, args, tensors)
        if name in WAITING or (
            name == "index" and any(each.dtype == torch.bool for each in tensors[1:])
        ):
            wait()
        if function is torch.ops.aten.mm.dtype:  # which only CUDA has
            return placed(args[0].float() @ args[1].float())
        if name in ("mm", "addmm") and args[0].dtype == torch.bfloat16:  # very slow on most CPUs
            return placed(function(*(each.float() for each in args), **kwargs).bfloat16())
        result = function(*args, **kwargs)
        for each in () if name == "copy_" else tree_leaves(result):
            if isinstance(each, torch.Tensor):
                placed(each)
        return result

    @staticmethod
    def check_sides(name, args, tensors):
        """The host's scalars may join in, and its indices are copied."""
        strays = [
            each
            for each in tensors
            if not is_there(each) and (each.ndim or (each is args[0] and name[-1] == "_"))
        ]
        if strays and (name == "copy_" or (name in ("index", "index_put_") and is_there(args[0]))):
            wait()
        elif strays:
            raise AssertionError(f"{name} was given tensors of both devices")


def to(self, *args, copy=False, **kwargs):
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if device is not None and device.type == "meta":
        return PLAIN.to(self, *args, **kwargs)
    if device is None or names_gpu(device) == is_there(self):
        return PLAIN.to(self, dtype or self.dtype, copy=copy)
    wait()
    return placed(PLAIN.to(self, dtype or self.dtype, copy=True), names_gpu(device))


def numpy(self, **kwargs):
    assert not is_there(self), "numpy was given a tensor of the GPU"
    return PLAIN.numpy(self, **kwargs)


def tolist(self):
    return PLAIN.tolist(to(self, CPU))


def lazy_weight(cls, shape, dtype, device):
    return placed(
        PLAIN._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU), names_gpu(device)
    )


def with_factories(function):
    """A lazy weight is read inside another operation, where torch has put the mode aside."""

    def watched(*args):
        with Factories():
            return function(*args)

    return watched


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@contextmanager
def mock_gpu(device=CUDA):
    """Within it, a run on that kind of device is on the stand-in."""
    attributes = {
        "device": property(lambda self: device if is_there(self) else PLAIN.device.__get__(self)),
        "is_cuda": property(lambda self: is_there(self) and device == CUDA),
        "is_cpu": property(lambda self: self.device == CPU),
        "cpu": lambda self: to(self, CPU),
        "_make_wrapper_subclass": staticmethod(lazy_weight),
        **{function.__name__: function for function in (to, numpy, tolist)},
    }
    waits.clear()
    memory.peak = memory.used
    with pytest.MonkeyPatch.context() as patch, Factories(), Operations():
        for name, value in attributes.items():
            patch.setattr(torch.Tensor, name, value)
        patch.setattr(Runner, "_value", with_factories(Runner._value))
        patch.setattr(Peers, "device", lambda _, asked: CPU if asked == "cpu" else device)
        patch.setattr(StandIn, "device", device)
        patch.setattr(torch.backends.mps, "is_available", lambda: device == MPS)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        patch.setattr(torch.cuda, "get_device_name", lambda _: "a stand-in")
        patch.setattr(torch, "Generator", HostGenerator)
        yield waits
