"""A container's health check: `python -m triptych_cli.probe HOST:PORT` exits with 0 if a gRPC service serves."""

import sys

from triptych_common.rpc.channels import is_serving

if __name__ == "__main__":
    sys.exit(0 if is_serving(sys.argv[1]) else 1)
