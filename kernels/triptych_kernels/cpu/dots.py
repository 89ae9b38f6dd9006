"""The dot-product instructions on which matmuls of rounded activations are built.

Each multiplies the narrow numbers in every 32-bit word of two registers, and adds the products to that word's sum.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from llvmlite import binding, ir

from triptych_kernels.cpu.simd import F32, I32, emit_call
from triptych_kernels.rounding import Rounding

I8, I16 = ir.IntType(8), ir.IntType(16)


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


class Dot(NamedTuple):
    """One instruction, at one width of register."""

    mnemonic: str
    feature: str  # LLVM's name for what a CPU needs.
    lanes: int  # Words in a register.
    sums: Literal["int16", "int32", "float32"]  # With int16, each half of a word has a sum of its own.
    weight_zero: int  # x86 takes one operand as unsigned bytes, so integer weights are stored with this added.
    instruction: Callable[[Any, Any, Any, Any], Any]  # Of (a builder, sums, weights, inputs).

    @property
    def rounding(self) -> Rounding:
        return "bfloat16" if self.sums == "float32" else "int8"

    @property
    def sum_type(self) -> Any:
        if self.sums == "int16":
            return ir.VectorType(I16, 2 * self.lanes)
        return ir.VectorType(F32 if self.sums == "float32" else I32, self.lanes)

    def emit(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        """sums + weights · inputs. Those two are vectors of words."""
        is_float = self.sums == "float32"
        numbers = ir.VectorType(_BFloatType(), 2 * self.lanes) if is_float else ir.VectorType(I8, 4 * self.lanes)
        return self.instruction(builder, sums, builder.bitcast(weights, numbers), builder.bitcast(inputs, numbers))


def _intrinsic(name: str) -> Callable[[Any, Any, Any, Any], Any]:
    return lambda builder, sums, weights, inputs: emit_call(builder, name, sums.type, sums, weights, inputs)


def _multiply_then_add(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """The first instruction would saturate, which rounding rules out. The second may wrap around.

    Left to itself, LLVM puts off the additions, and holds more products than there are registers.
    """
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.LiteralStructType([sums.type] * 2), [sums.type, weights.type, inputs.type])
    code = "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0"
    return builder.extract_value(builder.asm(kind, code, "=v,=v,0,v,v,~{memory}", [sums, weights, inputs], True), 0)


DOTS = {
    dot.feature: dot
    for dot in (
        Dot("vpdpbusd", "avx512vnni", 16, "int32", 128, _intrinsic("llvm.x86.avx512.vpdpbusd.512")),
        Dot("vpmaddubsw", "avx512bw", 16, "int16", 128, _multiply_then_add),
        Dot("vpdpbusd", "avxvnni", 8, "int32", 128, _intrinsic("llvm.x86.avx512.vpdpbusd.256")),
        Dot("vpmaddubsw", "avx2", 8, "int16", 128, _multiply_then_add),
        Dot("sdot", "dotprod", 4, "int32", 0, _intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8")),
        Dot("vdpbf16ps", "avx512bf16", 16, "float32", 0, _intrinsic("llvm.x86.avx512bf16.dpbf16ps.512")),
        Dot("bfdot", "bf16", 4, "float32", 0, _intrinsic("llvm.aarch64.neon.bfdot.v4f32.v8bf16")),
    )
}
"""By feature, the fastest first."""
