"""Compiles the Triton kernels for one GPU architecture, and prints a line of JSON for each binary. Needs no GPU.

Launches take Triton's own path, so that it specializes on their arguments as on a card.
It is a script because kernels that were defined for the interpreter cannot be compiled.
"""

import argparse
import json

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from support.triton_launches import launch_all
from triptych_kernels.cuda import backend
from triptych_kernels.cuda.launch import Card

FIRST_WITH_FP8 = 89


class AbsentCard:
    """As much of Triton's driver as compiling needs. Triton keeps its binaries apart by the device's number."""

    architecture = 0

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def compile_launches(architecture, once):
    card = AbsentCard()
    driver.set_active(card)
    backend.card_of = lambda _: Card(132, is_hopper=architecture == 90)
    run = JITFunction.run
    compiled = set()

    def compile_only(kernel, *args, grid, warmup, **constants):
        name = f"{kernel.fn.__module__}.{kernel.__name__}"
        if once and name in compiled:
            return
        compiled.add(name)
        has_fp8 = any(torch.is_tensor(each) and each.dtype == torch.float8_e4m3fn for each in args)
        card.architecture = max(architecture, FIRST_WITH_FP8) if has_fp8 else architecture
        binary = run(kernel, *args, grid=grid, warmup=True, **constants)
        report = {"kernel": name, "encoding": constants.get("ENCODING"), "cubin_bytes": len(binary.asm["cubin"])}
        report |= {"shared_bytes": binary.metadata.shared, "tensor_memory_columns": binary.metadata.tmem_size or 0}
        print(json.dumps(report), flush=True)

    JITFunction.run = compile_only
    launch_all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, help="the compute capability without its dot, such as 90")
    parser.add_argument("--once", action="store_true", help="only each kernel's first launch")
    compile_launches(**vars(parser.parse_args()))
