"""Sixteen float32 values that a kernel computes with as one.

LLVM turns them into the processor's own vectors. Lanes take +, -, * and / with each other and with
a number on the right. The functions here work inside kernels only.

Each is a numba intrinsic: it is called with its arguments' types as a kernel is compiled, and
returns a signature and a function that generates the code.
"""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_EXPONENT_BITS = 0x7F800000


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _as_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Returns the arguments as vectors. A number among them is repeated in every lane."""
    vectors = []
    for value, numba_type in zip(arguments, signature.args, strict=True):
        if numba_type != _lanes:
            number = context.cast(builder, value, numba_type, types.float32)
            in_first_lane = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
            value = builder.shuffle_vector(in_first_lane, in_first_lane, _INTEGERS(None))
        vectors.append(value)
    return vectors


def _elementwise(emit: Any, *argument_types: Any) -> tuple[Any, Any]:
    """Returns the signature and the code of an intrinsic that `emit` builds from vectors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature, arguments))

    return _lanes(*argument_types), generate


def _define_operator(function: Any, instruction: Any) -> None:
    """Teaches numba an operator with lanes on its left, as one LLVM instruction."""

    def result_type(left: Any, right: Any) -> Any:
        return _lanes if left == _lanes else None

    type_callable(function)(lambda context: result_type)
    _, generate = _elementwise(instruction)
    lower_builtin(function, _lanes, types.Any)(generate)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def _llvm_function(name: str) -> Any:
    """Returns an `emit` that calls one of LLVM's own functions on vectors."""

    def emit(builder: Any, *vectors: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        function = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.v{LANES}f32"
        )
        return builder.call(function, vectors)

    return emit


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Generates a pointer to the vector at `array[index]`, which are the first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    numbers = cgutils.unpack_tuple(builder, arguments[1])
    index = []
    for number, numba_type in zip(numbers, index_type, strict=True):
        index.append(context.cast(builder, number, numba_type, types.intp))
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, _FLOATS.as_pointer())


@intrinsic
def load(_context: Any, array: Any, index: Any) -> Any:
    """Reads lanes from `array[index]` on. The array is float32, and its last axis contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _lanes(array, index), generate


@intrinsic
def store(_context: Any, array: Any, index: Any, values: Any) -> Any:
    """Writes lanes where `load` would read them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, index, _lanes), generate


@intrinsic
def repeated(_context: Any, number: Any) -> Any:
    """Returns the number in every lane."""
    return _elementwise(lambda builder, vector: vector, number)


@intrinsic
def where_less(_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where left < right, and `otherwise` in the rest."""

    def emit(builder: Any, *vectors: Any) -> Any:
        left_lanes, right_lanes, then_lanes, otherwise_lanes = vectors
        is_less = builder.fcmp_ordered("<", left_lanes, right_lanes)
        return builder.select(is_less, then_lanes, otherwise_lanes)

    return _elementwise(emit, left, right, then, otherwise)


@intrinsic
def magnitude(_context: Any, values: Any) -> Any:
    return _elementwise(_llvm_function("fabs"), values)


@intrinsic
def nearest_whole(_context: Any, values: Any) -> Any:
    """Rounds to whole numbers. Ties go to the even one."""
    return _elementwise(_llvm_function("rint"), values)


@intrinsic
def power_of_two_below(_context: Any, values: Any) -> Any:
    """Returns the largest power of two that is at most each value's magnitude."""

    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.bitcast(vector, _INTEGERS)
        exponents = builder.and_(bits, _INTEGERS([_EXPONENT_BITS] * LANES))
        return builder.bitcast(exponents, _FLOATS)

    return _elementwise(emit, values)
