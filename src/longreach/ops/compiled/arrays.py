"""How a loop sees memory. No index is checked, and none may be negative.

`Floats` and `Ints` are tensors of up to four axes, with any strides:

    x[t, c]      one entry
    x[t, c:]     a vector: the next sixteen entries along the sliced axis, which may be any one.
                 Lanes past the end of that axis read as zero, and are not written.
    x[t, ...]    the tensor that is left of the other axes
    len(x)       0 for a tensor given as None, whose vectors are all zero

`Floats` may be stored as bfloat16, or if only read as int8. A loop sees fp32 all the same.

`Tiles` is a thread's scratch memory, and `new_tile()` a tile on its stack. Neither starts as zeros.
`tiles[k]` is a tile, `tile[j]` one of its sixteen vectors, and `tile[j, i]` one float.
Tiles are contiguous, so either index may run on into the next ones.
"""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from longreach.ops.compiled.vectors import LANES, LLVM_VECTOR, as_vector, summed_lanes, vector

AXES = 4
_WORD, _FLOATS = ir.IntType(64), ir.FloatType().as_pointer()


class TensorType(types.Type):
    """Entries of `dtype`, which memory holds as `stored`. uint16 stands for bfloat16."""

    def __init__(self, dtype: Any, stored: Any = None) -> None:
        self.dtype, self.stored = dtype, stored or dtype
        super().__init__(f"tensor({dtype}, {self.stored})")


class ScratchType(types.Type):
    """Contiguous floats with `axes` axes, all but the first of sixteen entries."""

    def __init__(self, axes: int) -> None:
        super().__init__(f"scratch({axes})")
        self.axes = axes


Floats = Annotated[Any, TensorType(types.float32)]
Ints = Annotated[Any, TensorType(types.int32)]
Tiles = Annotated[Any, ScratchType(3)]
Tile = Annotated[Any, ScratchType(2)]


@register_model(TensorType)
def _tensor_model(manager: Any, kind: Any) -> Any:
    sizes = types.UniTuple(types.int64, AXES)
    members = [("data", types.CPointer(kind.stored)), ("shape", sizes), ("strides", sizes)]
    return models.StructModel(manager, kind, members)


@register_model(ScratchType)
def _scratch_model(manager: Any, kind: Any) -> Any:
    return models.PrimitiveModel(manager, kind, _FLOATS)


make_attribute_wrapper(TensorType, "shape", "shape")


def _parts(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _indexed(memory: Any, index: Any) -> Any:
    """The type of `memory[index]`, or None if the memory is not of ours."""
    parts = _parts(index)
    if isinstance(memory, ScratchType):
        return (types.float32, vector, ScratchType(2))[memory.axes - len(parts)]
    if not isinstance(memory, TensorType):
        return None
    if parts[-1] == types.ellipsis:
        return memory
    return vector if any(isinstance(part, types.SliceType) for part in parts) else memory.dtype


type_callable(operator.getitem)(lambda _: _indexed)
type_callable(operator.setitem)(lambda _: lambda m, i, value: _indexed(m, i) and types.none)
type_callable(len)(lambda _: lambda x: types.int64 if isinstance(x, TensorType) else None)


def _like(value: Any, element: Any) -> Any:
    """The type of one `element`, or of sixteen if `value` is a vector."""
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _constant(value: Any, number: int) -> Any:
    return value.type([number] * LANES if isinstance(value.type, ir.VectorType) else number)


def _widened(builder: Any, value: Any) -> Any:
    """Emits stored entries as a loop sees them."""
    stored, floats = getattr(value.type, "element", value.type), _like(value, ir.FloatType())
    if stored == ir.IntType(8):
        return builder.sitofp(value, floats)
    if stored == ir.IntType(16):
        bits = builder.zext(value, _like(value, ir.IntType(32)))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), floats)
    return value


def _narrowed(builder: Any, value: Any, stored: Any) -> Any:
    """The inverse. bfloat16 is rounded to the nearest even, as in torch."""
    if stored != ir.IntType(16):
        return value
    bits = builder.bitcast(value, _like(value, ir.IntType(32)))
    odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
    rounded = builder.add(builder.add(bits, _constant(bits, 0x7FFF)), odd)
    is_nan = builder.fcmp_unordered("uno", value, value)
    rounded = builder.select(is_nan, _constant(bits, 0x7FC00000), rounded)
    return builder.trunc(builder.lshr(rounded, _constant(bits, 16)), _like(value, stored))


class _Place:
    """Emits the address of `memory[index]`, and its loads and stores."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.builder, self.kind = context, builder, _indexed(*kinds[:2])
        if isinstance(kinds[0], ScratchType):
            data, self.shape = values[0], []
            self.strides = [_WORD(LANES**axis) for axis in reversed(range(kinds[0].axes))]
        else:
            tensor = context.make_helper(builder, kinds[0], values[0])
            data, self.shape = tensor.data, cgutils.unpack_tuple(builder, tensor.shape)
            self.strides = cgutils.unpack_tuple(builder, tensor.strides)
        several = isinstance(kinds[1], types.BaseTuple)
        index = cgutils.unpack_tuple(builder, values[1]) if several else [values[1]]
        self.used = len(index) - 1
        self.run: tuple[Any, ...] = ()  # Of a sliced axis: its stride, and the entries left.
        for axis, (kind, value) in enumerate(zip(_parts(kinds[1]), index, strict=True)):
            if isinstance(kind, types.SliceType):
                at = context.make_helper(builder, kind, value).start
                self.run = self.strides[axis], builder.sub(self.shape[axis], at)
            elif kind == types.ellipsis:
                break
            else:
                at = context.cast(builder, value, kind, types.int64)
            data = builder.gep(data, [builder.mul(at, self.strides[axis])])
        self.address, self.lanes = data, ir.VectorType(data.type.pointee, LANES)

    def load(self) -> Any:
        builder = self.builder
        if isinstance(self.kind, ScratchType):
            return self.address
        if isinstance(self.kind, TensorType):
            rest = self.context.make_helper(builder, self.kind)
            rest.data, padding = self.address, [_WORD(0)] * self.used
            rest.shape = cgutils.pack_array(builder, self.shape[self.used :] + padding)
            rest.strides = cgutils.pack_array(builder, self.strides[self.used :] + padding)
            return rest._getvalue()
        if self.kind != vector:
            return _widened(builder, builder.load(self.address))
        if not self.run:
            return _widened(builder, self.load_whole())
        result, spare = (cgutils.alloca_once(builder, self.lanes) for _ in range(2))
        with builder.if_else(self._is_whole(), likely=True) as (directly, by_lane):
            with directly:
                builder.store(self.load_whole(), result)
            with by_lane:
                builder.store(self.lanes(None), spare)
                self._copy(self.address, self.run[0], spare, _WORD(1))
                builder.store(builder.load(spare), result)
        return _widened(builder, builder.load(result))

    def load_whole(self) -> Any:
        first = self.builder.bitcast(self.address, self.lanes.as_pointer())
        return self.builder.load(first, align=1)

    def store(self, value: Any, kind: Any) -> None:
        context, builder, stored = self.context, self.builder, self.lanes.element
        if self.kind != vector:
            value = context.cast(builder, value, kind, self.kind)
            builder.store(_narrowed(builder, value, stored), self.address)
            return
        value = _narrowed(builder, as_vector(context, builder, value, kind), stored)
        first = builder.bitcast(self.address, self.lanes.as_pointer())
        if not self.run:
            builder.store(value, first, align=1)
            return
        spare = cgutils.alloca_once(builder, self.lanes)
        with builder.if_else(self._is_whole(), likely=True) as (directly, by_lane):
            with directly:
                builder.store(value, first, align=1)
            with by_lane:
                builder.store(value, spare)
                self._copy(spare, _WORD(1), self.address, self.run[0])

    def _is_whole(self) -> Any:
        builder, (stride, left) = self.builder, self.run
        dense = builder.icmp_signed("==", stride, _WORD(1))
        return builder.and_(dense, builder.icmp_signed(">=", left, _WORD(LANES)))

    def _copy(self, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
        source, target = (self.builder.bitcast(p, self.address.type) for p in (source, target))
        arguments = source, source_stride, target, target_stride, self.run[1]
        self.builder.call(_lane_copier(self.builder.module, self.address.type), arguments)


def _lane_copier(module: Any, pointer: Any) -> Any:
    """A function that copies up to sixteen entries. It is rarely called, and slow to inline."""
    kind = ir.FunctionType(ir.VoidType(), [pointer, _WORD, pointer, _WORD, _WORD])
    function = cgutils.get_or_insert_function(module, kind, f"longreach_copy_{pointer.pointee}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        for attribute in ("noinline", "nounwind", "optsize"):
            function.attributes.add(attribute)
        builder = ir.IRBuilder(function.append_basic_block())
        source, source_stride, target, target_stride, left = function.args
        count = builder.select(builder.icmp_signed("<", left, _WORD(LANES)), left, _WORD(LANES))
        with cgutils.for_range(builder, count) as lane:
            value = builder.load(builder.gep(source, [builder.mul(lane.index, source_stride)]))
            builder.store(value, builder.gep(target, [builder.mul(lane.index, target_stride)]))
        builder.ret_void()
    return function


@lower_builtin(operator.getitem, TensorType, types.Any)
@lower_builtin(operator.getitem, ScratchType, types.Any)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _Place(context, builder, signature.args, values).load()


@lower_builtin(operator.setitem, TensorType, types.Any, types.Any)
@lower_builtin(operator.setitem, ScratchType, types.Any, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _Place(context, builder, signature.args, values).store(values[2], signature.args[2])
    return context.get_dummy_value()


@lower_builtin(len, TensorType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(context.make_helper(builder, *signature.args, *values).shape, 0)


@intrinsic
def whole(typing: Any, tensor: Any, index: Any) -> Any:
    """The vector from `index` on, with no test: sixteen contiguous entries must be there."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widened(builder, _Place(context, builder, signature.args, values).load_whole())

    return vector(tensor, index), lower


@intrinsic
def prefetch(typing: Any, tensors: Any, index: Any) -> Any:
    """Asks for each tensor's cache line at `index`, which may lie outside it."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        reading, every_level, data = number(0), number(3), number(1)
        for own, tensor in zip(tensors, cgutils.unpack_tuple(builder, values[0]), strict=True):
            place = _Place(context, builder, (own, index), (tensor, values[1]))
            address = builder.bitcast(place.address, cgutils.voidptr_t)
            builder.call(function, [address, reading, every_level, data])

    return types.none(tensors, index), lower


@intrinsic
def new_tile(typing: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            return builder.bitcast(builder.alloca(ir.ArrayType(LLVM_VECTOR, LANES)), _FLOATS)

    return ScratchType(2)(), lower


@intrinsic
def totals(typing: Any, tile: Any) -> Any:
    """The vector whose lane j is the sum of `tile[j]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.bitcast(values[0], LLVM_VECTOR.as_pointer())
        rows = [builder.load(builder.gep(first, [_WORD(j)]), align=4) for j in range(LANES)]
        return summed_lanes(builder, rows)

    return vector(tile), lower
