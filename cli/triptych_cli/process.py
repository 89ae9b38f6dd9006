"""The environment and logging of a process that runs models."""

import logging
import os

_ENVIRONMENT = {
    # An idle OpenMP thread spins across the gaps within a step, then sleeps, so the other service gets its core.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool would only sit beside torch's.
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "GRPC_VERBOSITY": "NONE",
}


def configure_process(role: str, log_level: str) -> None:
    """Before torch or grpc is imported, since they read the environment once."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.basicConfig(format=f"%(asctime)s {role:7} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("common", "kernels", "encoder", "llm", "gateway", "cli"):
        logging.getLogger(f"triptych_{package}").setLevel(log_level.upper())
