#!/bin/sh
# Spreads a fleet's bake over eight tasks with no GPU, which fill a store on the shared file system.
# Run it in the servers' own environment: sbatch scripts/fleet/array.sbatch DEPLOYMENTS STORE
#SBATCH --job-name=bake-kernels
#SBATCH --array=1-8
#SBATCH --cpus-per-task=16
#SBATCH --mem=12G
#SBATCH --time=30
set -eu
cache=$(mktemp -d)
trap 'rm -rf "$cache"' EXIT
DGPRECOMPILE_CACHE_ROOT=$cache python3 -m dgprecompile bake --all-jits --deployments "$1" --remote "$2" \
    --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
