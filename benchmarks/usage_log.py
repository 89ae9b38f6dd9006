"""Times `triptych usage`, and measures its peak memory, on logs of two sizes.

    python benchmarks/usage_log.py [LINES ...]

The lines are those that a service writes, for 20 tenants, 1,000 users, 2 models and 30 days, in a current log and a
rotated one. One request in 50 is retried, with a line in each file. The time is the whole command's, from its start.
A million lines take 0.7 GB of the temporary folder.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from triptych_common.media import Modality
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord

MODELS = ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "Qwen/Qwen2.5-VL-3B-Instruct")
RETRIED_ONE_IN = 50


def write_logs(rotated: Path, current: Path, num_lines: int) -> int:
    """Returns the number of requests."""
    rng = random.Random(0)
    usage = Usage(217, {Modality.IMAGE: 1088}, cached_tokens=64, completion_tokens=143)
    timings = Timings(*(rng.random() for _ in range(7)))
    line = json.loads(UsageRecord(Attempt("Generate", ""), "llm", "", "stop", usage, timings).as_line())
    num_requests = 0
    with rotated.open("w") as old, current.open("w") as new:
        while num_lines > 0:
            user = rng.randrange(1000)
            line |= {
                "time": f"2027-01-{rng.randint(1, 30):02}T{rng.randrange(24):02}:04:05.678+00:00",
                "request_id": rng.randbytes(16).hex(),
                "id": rng.randbytes(16).hex(),
                "model": rng.choice(MODELS),
                "tenant": f"tenant-{user % 20}",
                "user": f"user-{user}",
            }
            is_retried = num_lines > 1 and rng.randrange(RETRIED_ONE_IN) == 0
            for attempt, log in enumerate((old, new) if is_retried else (rng.choice((old, new)),), start=1):
                log.write(json.dumps(line | {"attempt": attempt}) + "\n")
                num_lines -= 1
            num_requests += 1
    return num_requests


def compress(path: Path) -> Path:
    with path.open("rb") as plain, gzip.open(archive := f"{path}.gz", "wb", compresslevel=6) as packed:
        shutil.copyfileobj(plain, packed)
    return Path(archive)


def measure(logs: Sequence[Path], by: str, num_requests: int) -> tuple[float, float, float]:
    """The command's seconds, CPU seconds and peak MiB. It checks that each request was billed once."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        command = [sys.executable, "-m", "triptych_cli", "usage", *map(str, logs), "--by", by, "--json"]
        process = subprocess.Popen(command, stdout=output)
        _, status, resources = os.wait4(process.pid, 0)
        elapsed_s = time.perf_counter() - started
        output.seek(0)
        # Row by row, since a child's peak starts at its parent's.
        assert status == 0 and sum(json.loads(row.strip(b"[], \n"))["requests"] for row in output) == num_requests
    peak_mib = resources.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return elapsed_s, resources.ru_utime + resources.ru_stime, peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[500_000, 2_000_000], metavar="LINES")
    sizes = parser.parse_args().sizes
    print(f"{'lines':>10}  {'logs':8}{'--by':24}{'lines/s':>9}{'a CPU s':>10}{'peak MiB':>10}")
    for num_lines in sizes:
        with tempfile.TemporaryDirectory() as folder:
            plain = [Path(folder, "usage.log.1"), Path(folder, "usage.log")]
            num_requests = write_logs(*plain, num_lines)
            cases = [("plain", plain, "tenant"), ("plain", plain, "tenant,user,model,day")]
            for kind, logs, by in [*cases, ("gzip", [compress(path) for path in plain], "tenant")]:
                elapsed_s, cpu_s, peak_mib = measure(logs, by, num_requests)
                rates = f"{num_lines / elapsed_s:>9,.0f}{num_lines / cpu_s:>10,.0f}"
                print(f"{num_lines:>10,}  {kind:8}{by:24}{rates}{peak_mib:>10.0f}", flush=True)


if __name__ == "__main__":
    main()
