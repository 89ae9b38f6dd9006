"""Checks and times the Triton kernels, the sampler and whole steps at Qwen2-VL-7B's shapes, on random weights.

    python benchmarks/gpu.py [PART ...] [--int8]           # needs about 40 GB on one card
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny     # tries the script without a GPU; its times mean nothing

The limit is bytes read over the speed of a plain reduction on the same card. It stops at the first wrong result.
"""

import argparse

import gpu_kernels
import gpu_steps
import torch
from gpu_timing import GPU, Bench

PARTS = {
    "attention": gpu_kernels.attention,
    "delta-net": gpu_kernels.delta_net,
    "matmuls": gpu_kernels.matmuls,
    "experts": gpu_kernels.experts,
    "sampler": gpu_steps.sampling,
    "steps": gpu_steps.steps,
}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}. By default all.")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--int8", action="store_true", help="Round the weights of the whole steps.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not GPU and not arguments.tiny:
        parser.error("torch sees no GPU")
    torch.manual_seed(0)
    bench = Bench(arguments.tiny, arguments.int8)
    print(f"{torch.cuda.get_device_name() if GPU else 'interpreter'}: memory read {bench.bytes_per_ms / 1e6:.0f} GB/s")
    for name in arguments.parts or PARTS:
        PARTS[name](bench)


if __name__ == "__main__":
    main()
