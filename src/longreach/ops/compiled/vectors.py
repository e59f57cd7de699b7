"""Teaches numba a vector of sixteen floats, which LLVM maps to whatever registers a CPU has.

Left to find vectors in scalar loops, LLVM is slow to compile, keeps few running sums in registers,
and uses only half of an AVX-512 unit.

Arithmetic and comparisons work lane by lane, and a number beside a vector stands in every lane.
`v[j]` is one lane. The compiler may not reorder a sum.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LLVM_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FUSE = ("contract",)  # A product and a sum may become one instruction.


class VectorType(types.Type):
    pass


class _MaskType(types.Type):
    pass


vector, _mask = VectorType("vector"), _MaskType("mask")
Vector = Annotated[Any, vector]


@register_model(VectorType)
def _vector_model(manager: Any, kind: Any) -> Any:
    return models.PrimitiveModel(manager, kind, LLVM_VECTOR)


@register_model(_MaskType)
def _mask_model(manager: Any, kind: Any) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(ir.IntType(1), LANES))


def vectors_in(width: int) -> int:
    return -(-width // LANES)


def as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Emits a vector as it is, or a number in every lane."""
    if kind == vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(LLVM_VECTOR(None), number, ir.IntType(32)(0))
    return _shuffled(builder, first, first, [0] * LANES)


def summed_lanes(builder: Any, rows: list[Any]) -> Any:
    """Emits the vector whose lane j is the sum of `rows[j]`, in three instructions a row.

    Each round packs two rows into one, in which every lane is the sum of two of theirs.
    """
    while half := len(rows) // 2:
        low = [LANES + lane - half if lane & half else lane for lane in range(LANES)]
        high = [lane + half for lane in low]
        rows = [
            builder.fadd(_shuffled(builder, a, b, low), _shuffled(builder, a, b, high))
            for a, b in zip(rows[:half], rows[half:], strict=True)
        ]
    return rows[0]


def _shuffled(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    return builder.shuffle_vector(a, b, _LLVM_INTEGERS(list(lanes)))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """The lowering of a function whose arguments may each be a vector or a number."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *[as_vector(context, builder, *pair) for pair in pairs])

    return lower


def _define(operations: Iterable[Any], result: Any, emit: Callable[..., Any]) -> None:
    for operation in operations:
        type_callable(operation)(lambda _: lambda a, b: result if vector in (a, b) else None)
        for kinds in (
            (VectorType, VectorType),
            (VectorType, types.Number),
            (types.Number, VectorType),
        ):
            lower_builtin(operation, *kinds)(_lanewise(emit))


_define([operator.add, operator.iadd], vector, lambda code, a, b: code.fadd(a, b, flags=_FUSE))
_define([operator.sub, operator.isub], vector, lambda code, a, b: code.fsub(a, b, flags=_FUSE))
_define([operator.mul, operator.imul], vector, lambda code, a, b: code.fmul(a, b, flags=_FUSE))
_define([operator.truediv], vector, lambda code, a, b: code.fdiv(a, b))
_define([operator.lt], _mask, lambda code, a, b: code.fcmp_ordered("<", a, b))
_define([operator.gt], _mask, lambda code, a, b: code.fcmp_ordered(">", a, b))

type_callable(operator.neg)(lambda _: lambda a: vector if a == vector else None)
lower_builtin(operator.neg, VectorType)(_lanewise(lambda code, a: code.fneg(a)))

type_callable(operator.getitem)(lambda _: lambda a, lane: types.float32 if a == vector else None)
lower_builtin(operator.getitem, VectorType, types.Integer)(
    lambda context, builder, signature, values: builder.extract_element(*values)
)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A number in every lane."""
    return vector(number), _lanewise(lambda builder, lanes: lanes)


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes in which a comparison holds, and `b` in the others."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = (
            as_vector(context, builder, values[1], a),
            as_vector(context, builder, values[2], b),
        )
        return builder.select(values[0], *choices)

    return vector(mask, a, b), lower


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(builder: Any, sums: Any) -> Any:
        for half in (8, 4, 2, 1):
            partners = _shuffled(builder, sums, sums, [lane ^ half for lane in range(LANES)])
            sums = builder.fadd(sums, partners)
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(vector), _lanewise(emit)


@intrinsic
def largest(typing: Any, lanes: Any) -> Any:
    """The largest of a vector's lanes. A NaN among them may be passed over."""

    def emit(builder: Any, tops: Any) -> Any:
        for half in (8, 4, 2, 1):
            partners = _shuffled(builder, tops, tops, [lane ^ half for lane in range(LANES)])
            tops = builder.select(builder.fcmp_ordered(">", partners, tops), partners, tops)
        return builder.extract_element(tops, ir.IntType(32)(0))

    return types.float32(vector), _lanewise(emit)


@intrinsic
def as_exponent(typing: Any, lanes: Any) -> Any:
    """The floats whose exponent fields are the lowest eight bits of these."""

    def emit(builder: Any, floats: Any) -> Any:
        bits = builder.shl(builder.bitcast(floats, _LLVM_INTEGERS), _LLVM_INTEGERS([23] * LANES))
        return builder.bitcast(bits, LLVM_VECTOR)

    return vector(vector), _lanewise(emit)
