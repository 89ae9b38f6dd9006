#!/usr/bin/env bash
# Writes the stubs. usage: generate.sh TOOLS_BIN OUT_DIR
set -euo pipefail
tools=$(cd "$1" && pwd) out=$(cd "$2" && pwd)
cd "$(dirname "$0")"
PATH=$tools:$PATH "$tools/python" -m grpc_tools.protoc -I . \
  --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" \
  triptych/v1/*.proto
rm "$out"/triptych/v1/common_pb2_grpc.py* # It has no service.
