"""Explicit float32 vector instructions for Numba kernels.

LLVM's vectoriser neither keeps a block of a matrix product in registers nor interleaves long
dependency chains, which costs a factor of two or more. The classes here emit LLVM IR while a kernel
is compiled. The IR is portable; only the vector width depends on the CPU.

Numba invalidates a cached kernel only when the kernel's own file changes. After editing a function
that kernels in other files call, delete the `*.nbi` files.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partialmethod
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

# Numba's cache is keyed by the same CPU features. On ARM, a vector takes two NEON registers.
LANES = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8
CACHE_LINE = 64  # bytes
EXP_BOUND_RATIO = 1.0615

INDEX, _INT32 = ir.IntType(64), ir.IntType(32)
_FLAGS = ("contract",)  # instructions with flags are exempt from Numba's reassociation


def _get_type(element: Any, width: int) -> Any:
    return element if width == 1 else ir.VectorType(element, width)


class Vector:
    """A float32 vector or scalar in LLVM IR. Operators emit instructions and broadcast numbers."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.width = builder, value, getattr(value.type, "count", 1)

    @classmethod
    def broadcast(cls, builder: Any, scalar: Any, width: int) -> "Vector":
        vector_type = _get_type(ir.FloatType(), width)
        if not isinstance(scalar, ir.Value):
            return cls(builder, vector_type(float(scalar)))
        if width == 1:
            return cls(builder, scalar)
        vector = builder.insert_element(vector_type(None), scalar, _INT32(0))
        return cls(
            builder, builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, width)(None))
        )

    def _convert(self, operand: "Vector | float") -> Any:
        if isinstance(operand, Vector):
            return operand.value
        return self.broadcast(self.builder, operand, self.width).value

    def _emit(self, instruction: str, operand: "Vector | float", reflect: bool = False) -> "Vector":
        operands = (self.value, self._convert(operand))[:: -1 if reflect else 1]
        return Vector(self.builder, getattr(self.builder, instruction)(*operands, flags=_FLAGS))

    __add__ = __radd__ = partialmethod(_emit, "fadd")
    __mul__ = __rmul__ = partialmethod(_emit, "fmul")
    __sub__, __rsub__ = partialmethod(_emit, "fsub"), partialmethod(_emit, "fsub", reflect=True)
    __truediv__ = partialmethod(_emit, "fdiv")
    __rtruediv__ = partialmethod(_emit, "fdiv", reflect=True)

    def select(self, comparison: str, operand: Any, if_true: Any, if_false: Any) -> "Vector":
        """Select by `self comparison operand`, which is false if either is NaN."""
        condition = self.builder.fcmp_ordered(comparison, self.value, self._convert(operand))
        choices = self._convert(if_true), self._convert(if_false)
        return Vector(self.builder, self.builder.select(condition, *choices))

    def maximum(self, operand: "Vector | float") -> "Vector":
        """Return the larger value; NaN if `self` is NaN."""
        return self.select("<", operand, operand, self)

    def exp(self) -> "Vector":
        """Approximate eˣ to a relative 1e-5, with x clamped to ±40 to avoid subnormal numbers."""
        power = self.select(">", 40, 40, self).maximum(-40) * 1.442695041
        # Adding 1.5 · 2²³ rounds to an integer, which becomes the exponent bits when shifted.
        offset = 1.5 * 2**23 + 127
        biased = power + offset
        r = power - (biased - offset)
        series = 0.0555041087 + r * (0.0096181291 + r * (0.0013333558 + r * 0.0001540353))
        series = 1 + r * (0.6931471806 + r * (0.2402265070 + r * series))
        integers = _get_type(_INT32, self.width)
        bits = self.builder.bitcast(biased.value, integers)
        bits = self.builder.shl(bits, integers(23))
        return series * Vector(self.builder, self.builder.bitcast(bits, self.value.type))

    def bound_exp(self) -> "Vector":
        """Return a cheap upper bound on eˣ for x ≤ 0: at most `EXP_BOUND_RATIO` · eˣ + 2⁻³⁰.

        A float's bits, read as an integer, interpolate its logarithm linearly (Schraudolph, 1999).
        """
        bits = self * (1.442695041 * 2**23) + 127 * 2**23
        bits = bits.select(">", 97 * 2**23, bits, 97 * 2**23)
        integers = self.builder.fptosi(bits.value, _get_type(_INT32, self.width))
        return Vector(self.builder, self.builder.bitcast(integers, self.value.type))


class Array:
    """Emits unchecked accesses to a float32 Numba array.

    Indexing the leading axes, or `...` of a 1D array, accesses the vector of `width` elements that
    starts at `column` of the last axis, which must be contiguous.
    """

    def __init__(
        self, context: Any, builder: Any, array_type: Any, value: Any, column: Any, width: int
    ) -> None:
        if array_type.dtype != numba.float32:
            raise numba.TypingError(f"Expected a float32 array, got {array_type}.")
        array = context.make_array(array_type)(context, builder, value)
        self.builder, self.data, self.column, self.width = builder, array.data, column, width
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        if array_type.layout != "A":  # a constant stride saves address arithmetic
            self.strides[0 if array_type.layout == "F" else -1] = INDEX(4)

    def locate(self, *indices: Any) -> Any:
        """Return the address of an element. Omitted trailing indices are 0."""
        address = self.builder.bitcast(self.data, cgutils.voidptr_t)
        for index, stride in zip(indices, self.strides, strict=False):
            offset = self.builder.mul(INDEX(index) if isinstance(index, int) else index, stride)
            address = self.builder.gep(address, [offset])
        return self.builder.bitcast(address, self.data.type)

    def _locate_vector(self, key: Any) -> Any:
        indices = () if key is ... else key if isinstance(key, tuple) else (key,)
        address = self.builder.gep(self.locate(*indices), [self.column])
        return self.builder.bitcast(address, _get_type(ir.FloatType(), self.width).as_pointer())

    def __getitem__(self, key: Any) -> Vector:
        return Vector(self.builder, self.builder.load(self._locate_vector(key), align=4))

    def __setitem__(self, key: Any, vector: Vector | float) -> None:
        if not isinstance(vector, Vector):
            vector = Vector.broadcast(self.builder, vector, self.width)
        self.builder.store(vector.value, self._locate_vector(key), align=4)

    def broadcast(self, *indices: Any) -> Vector:
        """Load one element into all lanes."""
        return Vector.broadcast(self.builder, self.builder.load(self.locate(*indices)), self.width)

    def prefetch(self, distance: Any) -> None:
        """Prefetch the vector `distance` elements ahead in a 1D array, or past its end."""
        start = self.builder.gep(self.data, [self.builder.add(self.column, distance)])
        for offset in range(0, self.width, CACHE_LINE // 4):
            emit_prefetch(self.builder, self.builder.gep(start, [INDEX(offset)]))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch into the L2 cache, which never faults."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *map(_INT32, (0, 2, 1))])


def accumulate(count: Any, totals: list[Vector], update: Callable[..., Any]) -> list[Vector]:
    """Emit `totals = update(index, *totals)` for each index below `count`, in registers."""
    builder = totals[0].builder
    variables = [cgutils.alloca_once_value(builder, total.value) for total in totals]

    def load_totals() -> list[Vector]:
        return [Vector(builder, builder.load(variable)) for variable in variables]

    with cgutils.for_range(builder, count) as loop:
        for total, variable in zip(update(loop.index, *load_totals()), variables, strict=True):
            builder.store(total.value, variable)
    return load_totals()


def iter_cases(builder: Any, key: Any, candidates: Iterable[int]) -> Iterator[int]:
    """Yield each candidate. The loop body's instructions run only if `key` equals it."""
    for candidate in candidates:
        with builder.if_then(builder.icmp_signed("==", key, key.type(candidate))):
            yield candidate


def vectorise(
    body: Callable[..., None], widths: tuple[int, ...] = (4 * LANES, LANES, 1)
) -> Callable[..., None]:
    """Turn `body(*arguments)` into a loop `(count, *arguments)` over the last axis, for kernels.

    `body` runs at compile time. It receives an array as an `Array`, a float as a `Vector` and an
    integer as an IR value.

    Args:
        widths: descending powers of two, each for the columns that the previous one leaves. A
            vector of several registers interleaves their dependency chains.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def wrap(value_type: Any, value: Any, column: Any, width: int) -> Any:
            if isinstance(value_type, numba.types.Array):
                return Array(context, builder, value_type, value, column, width)
            if isinstance(value_type, numba.types.Float):
                scalar = context.cast(builder, value, value_type, numba.float32)
                return Vector.broadcast(builder, scalar, width)
            return value

        typed = list(
            zip(signature.args[1], cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        )
        start = INDEX(0)
        for width in widths:
            end = builder.and_(arguments[0], INDEX(-width))
            with cgutils.for_range_slice(builder, start, end, INDEX(width)) as (column, _):
                body(*(wrap(*argument, column, width) for argument in typed))
            start = end

    @numba.extending.intrinsic
    def loop(_context: Any, count: Any, *arguments: Any) -> Any:
        return numba.void(numba.int64, numba.types.StarArgTuple.from_types(arguments)), generate

    return loop


@vectorise
def fill_zeros(target: Array) -> None:
    target[...] = 0


@vectorise
def copy(source: Array, target: Array, prefetch_distance: Any) -> None:
    source.prefetch(prefetch_distance)
    target[...] = source[...]
