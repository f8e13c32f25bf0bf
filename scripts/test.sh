#!/usr/bin/env bash
# Runs ruff, mypy and the tests. `--older` runs the tests that call DeepGEMM, on the older stack.
# Other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environments.sh"
cd "$ROOT"

stack=default
if [[ ${1:-} == --older ]]; then
    stack=older
    shift
fi
environment $stack
has_nvcc || export CUDA_HOME=$(site_packages $stack)/nvidia/cu13
bin=$ENVS/$stack/bin

if [[ $stack == older ]]; then
    exec "$bin/python" -m pytest -m "stack or gpu" "$@"
fi
environment sglang
environment vllm
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/lint-imports" --no-cache --no-logo
"$bin/mypy" --cache-dir "$ENVS/mypy-cache"
exec "$bin/python" -m pytest "$@"
