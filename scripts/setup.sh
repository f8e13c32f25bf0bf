#!/usr/bin/env bash
# Makes an environment with the default stack, and bakes DeepSeek-V3. Arguments are passed on to the bake.
set -euo pipefail
source "$(dirname "$0")/environments.sh"

environment default
"$ENVS/default/bin/python" -m dgprecompile --model deepseek-ai/DeepSeek-V3 --tp 8 "$@"
echo "To use it: source $ENVS/default/bin/activate" >&2
