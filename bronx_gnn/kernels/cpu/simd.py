"""Fixed-width vectors for Numba kernels.

Numba's own vectoriser sees a loop of unknown length around a gather, and keeps the running sum in memory. Naming
the width makes a node's whole block one LLVM vector, which stays in registers across its edges and is cut to the
processor's own width, whether AVX-512, AVX2 or NEON.

Widths and counts must be compile-time constants. Numba's disk cache does not notice a change to this file: after
editing it, remove `__pycache__`.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)
_BFLOAT16 = types.uint16
"""The type under which `jit.py` passes its bits."""


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


def _row_pointer(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """The address of `args[0][args[1]]`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    row = context.cast(builder, args[1], signature.args[1], types.intp)
    stride = builder.extract_value(array.strides, 0)
    if signature.args[0].ndim == 1 and signature.args[0].layout == "C":
        stride = stride.type(signature.args[0].dtype.bitwidth // 8)
    offset = builder.mul(row, stride)
    address = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
    return builder.bitcast(address, pointee.as_pointer())


def _pick(builder: Any, vector: Any, positions: Iterable[int]) -> Any:
    chosen = list(positions)
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(chosen)), chosen))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, row: Any, width: Any) -> Any:
    """`array[row]`, flattened. The row itself must be contiguous. bfloat16 comes as float32."""
    stored = Vector(array.dtype, width.literal_value)
    vector = Vector(types.float32, stored.width) if array.dtype == _BFLOAT16 else stored

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _row_pointer(context, builder, signature, args, context.get_value_type(stored))
        value = builder.load(pointer, align=array.dtype.bitwidth // 8)
        if vector is stored:
            return value
        bits = builder.zext(value, ir.VectorType(_INT32, stored.width))
        return builder.bitcast(builder.shl(bits, _each(bits, 16)), context.get_value_type(vector))

    return vector(array, row, width), build


@intrinsic(prefer_literal=True)
def gather(_: Any, array: Any, rows: Any, start: Any, count: Any, width: Any) -> Any:
    """The rows `rows[start : start + count]` of a flat array, end to end. `count` is a power of two."""
    piece = Vector(array.dtype, width.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = context.make_array(array)(context, builder, args[0]).data
        numbers = context.make_array(rows)(context, builder, args[1]).data
        first = context.cast(builder, args[2], start, types.intp)
        pieces = []
        for position in range(count.literal_value):
            number = builder.load(builder.gep(numbers, [builder.add(first, first.type(position))]))
            offset = builder.mul(context.cast(builder, number, rows.dtype, types.intp), first.type(piece.width))
            pointer = builder.bitcast(builder.gep(values, [offset]), context.get_value_type(piece).as_pointer())
            pieces.append(builder.load(pointer, align=array.dtype.bitwidth // 8))
        while len(pieces) > 1:
            size = 2 * pieces[0].type.count
            both = ir.Constant(ir.VectorType(_INT32, size), list(range(size)))
            pieces = [builder.shuffle_vector(*pair, both) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
        return pieces[0]

    return Vector(array.dtype, count.literal_value * piece.width)(array, rows, start, count, width), build


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """`array[row] = vector`, rounded to the nearest if the array is of bfloat16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == _BFLOAT16:
            bits = builder.bitcast(value, ir.VectorType(_INT32, vector.width))
            rounded = builder.lshr(builder.add(bits, _each(bits, 1 << 15)), _each(bits, 16))
            value = builder.trunc(rounded, ir.VectorType(ir.IntType(16), vector.width))
        pointer = _row_pointer(context, builder, signature, args, value.type)
        builder.store(value, pointer, align=array.dtype.bitwidth // 8)

    return types.void(array, row, vector), build


def _each(like: Any, number: int) -> Any:
    return ir.Constant(like.type, [number] * like.type.count)


@intrinsic
def add_to(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """`array[row] += vector`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _row_pointer(context, builder, signature, args, args[2].type)
        align = array.dtype.bitwidth // 8
        total = builder.fadd(builder.load(pointer, align=align), args[2], flags=("contract",))
        builder.store(total, pointer, align=align)

    return types.void(array, row, vector), build


@intrinsic
def prefer_wide_vectors(_: Any) -> Any:
    """Let the loops of the calling function use AVX-512, from which LLVM otherwise holds back on Intel's chips."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own `add` refuses the attributes that it does not know.
        set.update(builder.function.attributes, {"noinline", '"prefer-vector-width"="512"'})

    return types.void(), build


@intrinsic(prefer_literal=True)
def prefetch(_: Any, array: Any, row: Any, width: Any) -> Any:
    """Start bringing `array[row]` into the cache."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _row_pointer(context, builder, signature, args, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, width.literal_value * array.dtype.bitwidth // 8, _CACHE_LINE_BYTES):
            for_reading = _INT32(0)
            into_level_2 = _INT32(2)
            data = _INT32(1)
            builder.call(hint, [builder.gep(start, [_INT32(offset)]), for_reading, into_level_2, data])

    return types.void(array, row, width), build


@intrinsic(prefer_literal=True)
def full(_: Any, like: Any, value: Any, width: Any) -> Any:
    """`width` copies of `value`, in the type of the array `like`."""
    vector = Vector(like.dtype, width.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.cast(builder, args[1], signature.args[1], like.dtype)
        first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
        return _pick(builder, first, [0] * vector.width)

    return vector(like, value, width), build


@intrinsic(prefer_literal=True)
def spread(_: Any, lanes: Any, channels: Any) -> Any:
    """Repeat each lane's value for each of its channels: `[a, b]` to `[a, a, b, b]`."""
    count = channels.literal_value

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pick(builder, args[0], (position // count for position in range(lanes.width * count)))

    return Vector(lanes.dtype, lanes.width * count)(lanes, channels), build


@intrinsic(prefer_literal=True)
def fold(_: Any, block: Any, channels: Any) -> Any:
    """Sum each lane over its channels: `[a, b, c, d]` to `[a + b, c + d]`. It is the transpose of `spread`."""
    lanes = block.width // channels.literal_value

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        count = channels.literal_value
        if count in (2, 4, 8):  # Exchanges among neighbours stay within a register, and so are the cheapest shuffles.
            for distance in (1, 2, 4)[: count.bit_length() - 1]:
                value = builder.fadd(value, _pick(builder, value, (place ^ distance for place in range(block.width))))
            return _pick(builder, value, range(0, block.width, count))
        while count > 1:
            pieces = 2 if count % 2 == 0 else count
            length = count // pieces
            total, *others = (
                _pick(builder, value, (lane * count + start + i for lane in range(lanes) for i in range(length)))
                for start in range(0, count, length)
            )
            for other in others:
                total = builder.fadd(total, other)
            value = total
            count = length
        return value

    return Vector(block.dtype, lanes)(block, channels), build


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """The larger of each pair. A NaN in `first` is kept."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[1], args[0])

    return first(first, second), build


@intrinsic
def where_at_most(_: Any, values: Any, limits: Any, then: Any, otherwise: Any) -> Any:
    """`np.where(values <= limits, then, otherwise)`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", args[0], args[1]), args[2], args[3])

    return then(values, limits, then, otherwise), build


def _define(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer(_: Any) -> Any:
        return lambda first, second: first if isinstance(first, Vector) and first == second else None

    @lower_builtin(function, Vector, Vector)
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # "contract" lets a product and a sum become one instruction, and allows no reordering.
        return getattr(builder, instruction)(*args, flags=("contract",))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
