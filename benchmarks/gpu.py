"""Checks every kernel and family on this machine's first card, then times kernels and steps at real shapes.

    python benchmarks/gpu.py [PART ...] [--int8]           # random weights, no network
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny     # tries the script without a GPU; its times mean nothing

The limit is bytes read over the speed of a plain reduction on the same card. A failure stops nothing else, and makes
the exit status 1. What this card or these libraries cannot run is named as skipped.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable

import gpu_checks
import gpu_decode
import gpu_kernels
import torch
from gpu_timing import GPU, Bench, Skipped

from triptych_cli.process import configure_process
from triptych_cli.tiny import FAMILY_NAMES
from triptych_common.settings import GIB
from triptych_kernels import CannotLoad
from triptych_kernels.selection import check_cards

STEPS_BYTES = 40 * GIB  # Qwen2-7B twice: ours and transformers'.


def sampler(bench: Bench) -> None:
    import gpu_steps  # Late, since every checking process imports this file, and needs none of that.

    gpu_steps.sampling(bench)


def steps(bench: Bench) -> None:
    """Where the whole model cannot run beside transformers', decode is timed on the layers that fit."""
    can_compare = bench.kernels().name == "triton" and (bench.tiny or bench.free_bytes >= STEPS_BYTES)
    if can_compare:
        import gpu_steps

        gpu_steps.steps(bench)
    if bench.tiny or not can_compare:
        gpu_decode.decode(bench)
    if not can_compare:
        raise Skipped(f"whole steps beside transformers need the Triton kernels and {STEPS_BYTES // GIB} GiB free")


PARTS: dict[str, Callable[[Bench], None]] = {
    "kernels": gpu_checks.kernels,
    "families": gpu_checks.families,
    "attention": gpu_kernels.attention,
    "delta-net": gpu_kernels.delta_net,
    "matmuls": gpu_kernels.matmuls,
    "experts": gpu_kernels.experts,
    "sampler": sampler,
    "steps": steps,
}


def run_part(name: str, bench: Bench) -> bool:
    """Whether nothing was wrong."""
    started = time.perf_counter()
    try:
        PARTS[name](bench)
    except Skipped as reason:
        print(f"skipped: {reason}")
    except torch.OutOfMemoryError:
        print(f"skipped: the rest of {name}, for lack of memory")
    except SystemExit as wrong:
        print(f"FAILED: {wrong}")
        return False
    except Exception:
        traceback.print_exc()
        return False
    finally:
        print(f"({name} took {time.perf_counter() - started:.0f} s)\n", flush=True)
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}. By default all.")
    parser.add_argument("--tiny", action="store_true", help="Small shapes, and few of the checks.")
    parser.add_argument("--int8", action="store_true", help="Round the weights of the whole steps.")
    parser.add_argument("--family", action="append", choices=FAMILY_NAMES, metavar="NAME", help="Check only these.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    return arguments


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    configure_process("benchmark", "warning")
    try:
        check_cards([0] if GPU or not arguments.tiny else [])
    except CannotLoad as error:
        sys.exit(str(error))
    if not GPU and not arguments.tiny:
        sys.exit("torch sees no GPU")
    torch.manual_seed(0)
    bench = Bench(arguments.tiny, arguments.int8, arguments.family or ())
    device = torch.cuda.get_device_name() if GPU else "interpreter"
    print(
        f"{device}: {bench.kernels().name} kernels in {bench.dtype}, memory read {bench.bytes_per_ms / 1e6:.0f} GB/s\n"
    )
    if failed := [name for name in arguments.parts or PARTS if not run_part(name, bench)]:
        sys.exit(f"FAILED: {', '.join(failed)}")
    print("no check failed")


if __name__ == "__main__":
    main()
