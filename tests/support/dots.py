"""Twins of the dot-product instructions, and their tiles compiled for other CPUs.

A twin replaces only the instruction, by its manual's definition in plain LLVM. Widths and layouts stay the real ones.
"""

import hashlib
from pathlib import Path

from llvmlite import binding, ir

from triptych_kernels.cpu import dot_rows, dot_tiles
from triptych_kernels.cpu.dots import DOTS, I8, I16
from triptych_kernels.cpu.simd import F32, I32, I64, emit_call
from triptych_kernels.cpu.target import TILE_ROWS
from triptych_kernels.cpu.tile import step

ARM = ("dotprod", "bf16")
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]  # Compiled twins are kept on disk.


def _every(builder, vector, count):
    """The vector's elements, dealt out to `count` vectors."""
    lanes = vector.type.count
    orders = (ir.VectorType(I32, lanes // count)([*range(first, lanes, count)]) for first in range(count))
    return [builder.shuffle_vector(vector, vector, order) for order in orders]


def _byte_products(builder, first, second, first_is_signed):
    wide = ir.VectorType(I32, first.type.count)
    return builder.mul((builder.sext if first_is_signed else builder.zext)(first, wide), builder.sext(second, wide))


def _vpdpbusd(builder, sums, first, second, first_is_signed=False):
    for products in _every(builder, _byte_products(builder, first, second, first_is_signed), 4):
        sums = builder.add(sums, products)
    return sums


def _sdot(builder, sums, first, second):
    return _vpdpbusd(builder, sums, first, second, first_is_signed=True)


def _vpmaddubsw(builder, sums, first, second):
    pairs = (
        builder.trunc(each, sums.type) for each in _every(builder, _byte_products(builder, first, second, False), 2)
    )
    return builder.add(sums, emit_call(builder, f"llvm.sadd.sat.v{sums.type.count}i16", sums.type, *pairs))


def _bfloat16_pairs(builder, sums, first, second):
    """Both makers' instructions, but for how they round the last bit."""

    def floats(vector):
        words = ir.VectorType(I32, vector.type.count)
        bits = builder.zext(builder.bitcast(vector, ir.VectorType(I16, words.count)), words)
        return builder.bitcast(builder.shl(bits, words([16] * words.count)), ir.VectorType(F32, words.count))

    even, odd = _every(builder, builder.fmul(floats(first), floats(second)), 2)
    return builder.fadd(builder.fadd(sums, odd), even)


_EMULATIONS = {
    "vpdpbusd": _vpdpbusd,
    "vpmaddubsw": _vpmaddubsw,
    "sdot": _sdot,
    "vdpbf16ps": _bfloat16_pairs,
    "bfdot": _bfloat16_pairs,
}


def emulated(feature):
    """A Dot that any CPU runs."""
    dot = DOTS[feature]._replace(feature=f"{feature}_{_VERSION}", instruction=_EMULATIONS[DOTS[feature].mnemonic])
    return DOTS.setdefault(dot.feature, dot)


def tile_program(dot, x, strips):
    """A Linux program for Arm that rounds `x`, runs a tile on two `strips`, and prints the tile's bytes."""
    module = ir.Module()

    def memory(name, data):
        home = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        home.initializer = home.value_type(bytearray(data))
        home.align = 64
        return builder.bitcast(home, F32.as_pointer())

    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start").append_basic_block())
    group_inputs, row_words = dot_tiles.GROUP_INPUTS[dot.rounding], dot_tiles.ROW_WORDS[dot.rounding]
    rows, groups = len(x), x.shape[1] // group_inputs
    size = rows * dot_tiles.SPAN * 4
    floats, lines = memory("x", x.numpy().tobytes()), memory("lines", strips.numpy().tobytes())
    a, c = memory("a", bytes(groups * TILE_ROWS * row_words * 4)), memory("c", bytes(size))
    for row in range(rows):
        source, words = step(builder, floats, row, x.shape[1]), step(builder, a, row, row_words)
        dot_rows.emit_round(dot, builder, source, I64(groups), words, I64(TILE_ROWS * row_words))
    dot_tiles.emit_tile(dot, builder, rows, 2, c, a, I64(groups), lines, I64(strips.stride(0)), lines, I64(1))
    if dot.feature in ARM:
        emit_call(builder, "print_and_exit", ir.VoidType(), I64(1), c, I64(size))
    builder.ret_void()
    return module


PRINT_AND_EXIT = "print_and_exit:\n mov x8, 64\n svc 0\n mov x0, 0\n mov x8, 93\n svc 0\n"


def assembly(module, dot):
    """For a CPU with the instruction."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, features = ("aarch64", "+neon") if dot.feature in ARM else ("x86_64", "+avx2,+fma")
    machine = binding.Target.from_triple(f"{triple}-linux-gnu").create_target_machine(
        features=f"{features},+{dot.feature}", opt=3, reloc="static", codemodel="small"
    )
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)
