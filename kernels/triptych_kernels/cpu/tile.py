"""The register tile: the inner loop of both matmuls and attention.

It computes C[rows, 16 * vectors] += A[rows, depth] @ B[depth, 16 * vectors], with C in registers.
Every element is summed in order of depth whatever the tile's shape, so a token's result does not depend
on what it is batched with. The functions here run at compile time and write LLVM's instructions.
"""

# mypy: allow-untyped-decorators

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.simd import (
    F32,
    FLOATS,
    I32,
    I64,
    LANES,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from triptych_kernels.cpu.target import has

_CROWDING_SUMS = 20  # Of AVX-512's 32 registers. With so many, a tile has none to spare for reading ahead.


def step(builder: Any, base: Any, index: Any, stride: Any) -> Any:
    """base + index * stride."""
    index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
    return builder.gep(base, [builder.mul(index, stride)])


def prefetch(builder: Any, address: Any) -> None:
    """For reading, into L2. Any address is safe."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@intrinsic
def expect(_: Any, base: Any, offset: Any) -> Any:
    """`prefetch` of the element at `offset`, for compiled Python."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch(builder, builder.gep(args[0], [args[1]]))

    return types.none(base, types.int64), codegen


def forget_memory(builder: Any, computed: Sequence[Any] = ()) -> None:
    """No instruction. It has operands read again, where the compiler would hold them and run out of registers.

    The vectors in `computed`, each one register of x86, are finished before anything more is read.
    """
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [vector.type for vector in computed])
    builder.asm(kind, "", "v," * len(computed) + "~{memory}", computed, side_effect=True)


def from_memory(builder: Any, name: str, constant: Any) -> Any:
    """Reads a constant as if it could change, so that `forget_memory` frees its register too."""
    if name not in builder.module.globals:
        home = ir.GlobalVariable(builder.module, constant.type, name)
        home.initializer = constant
        home.linkage = "linkonce_odr"
    return builder.load(builder.module.globals[name])


class Tile:
    """The sums of one tile of C, from zero or from what C holds."""

    def __init__(self, builder: Any, c: Any, c_stride: Any, rows: int, vectors: int, resume: bool) -> None:
        self._builder = builder
        self._homes = [
            [step(builder, step(builder, c, row, c_stride), vector, LANES) for vector in range(vectors)]
            for row in range(rows)
        ]
        self._sums = [
            [cgutils.alloca_once_value(builder, emit_load(builder, h) if resume else FLOATS(None)) for h in row]
            for row in self._homes
        ]

    def add(self, a: Any, a_stride: Any, line: Sequence[Any], first: int = 0) -> None:
        """Adds the outer product of a column of A and a line of B, which may be only its vectors from `first`."""
        builder = self._builder
        for row, sums in enumerate(self._sums):
            factor = emit_splat(builder, builder.load(step(builder, a, row, a_stride), typ=F32))
            own = sums[first : first + len(line)]
            for total, vector in zip(own, line, strict=True):
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)
            if has("avx512f") and len(self._sums) * len(sums) >= _CROWDING_SUMS:
                # Or LLVM reads several lines ahead and spills them, which costs the tile a sixth of its speed.
                forget_memory(builder, [builder.load(total) for total in own])

    def save(self, scales: Sequence[Any] = ()) -> None:
        """With a scale for each column, it adds the scaled sums to C."""
        builder = self._builder
        for homes, sums in zip(self._homes, self._sums, strict=True):
            for vector, (home, total) in enumerate(zip(homes, sums, strict=True)):
                value = builder.load(total)
                value = emit_fma(builder, value, scales[vector], emit_load(builder, home)) if scales else value
                emit_store(builder, home, value)


def by_shape(
    name: str, heights: Sequence[int], widths: Sequence[int], body: Callable[..., None]
) -> Callable[..., None]:
    """Code that calls `body`'s version for the height and width in its first two arguments.

    Each version is a function of its own: inlined, it would share registers with the caller's loops.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        height, width, *operands = args
        done = builder.append_basic_block("done")
        switch = builder.switch(builder.add(builder.mul(width, I64(max(heights))), height), done)
        for rows, columns in ((rows, columns) for columns in widths for rows in heights):
            kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
            function = cgutils.get_or_insert_function(builder.module, kind, f"{name}_{rows}_{columns}")
            if function.is_declaration:
                function.linkage = "internal"
                function.attributes.add("noinline")
                inner = ir.IRBuilder(function.append_basic_block("entry"))
                body(inner, rows, columns, *function.args)
                inner.ret_void()
            case = builder.append_basic_block(f"rows{rows}_{columns}")
            switch.add_case(I64(columns * max(heights) + rows), case)
            builder.position_at_end(case)
            builder.call(function, operands)
            builder.branch(done)
        builder.position_at_end(done)

    return codegen
