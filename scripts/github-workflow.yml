# Bakes a fleet's caches, of every JIT, over four runners with no GPU, and uploads them as one verified archive.
# Copy it to .github/workflows/, and set PACKAGE to where pip finds dgprecompile.
name: deep-gemm-cache

on:
  workflow_dispatch:
  push:
    paths: [scripts/deployments.toml]

permissions:
  contents: read

env:
  PACKAGE: .
  DEPLOYMENTS: scripts/deployments.toml
  DGPRECOMPILE_CACHE_ROOT: /opt/kernels
  DGPRECOMPILE: "1"  # as the servers have it

jobs:
  bake:
    runs-on: ubuntu-latest
    container: lmsysorg/sglang:v0.5.23
    strategy:
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install "$PACKAGE"
      - id: plan
        run: |
          python3 -m dgprecompile plan --all-jits --deployments "$DEPLOYMENTS" --shard "$SHARD" --json > plan.json
          python3 -c 'import json; print("key=" + json.load(open("plan.json"))["cache_key"])' >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: ${{ env.DGPRECOMPILE_CACHE_ROOT }}
          key: ${{ steps.plan.outputs.key }}
      - run: |
          python3 -m dgprecompile bake --all-jits --deployments "$DEPLOYMENTS" --shard "$SHARD"
          python3 -m dgprecompile export "shard-${SHARD%/*}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: shard-*.tar.gz

  merge:
    needs: bake
    runs-on: ubuntu-latest
    container: lmsysorg/sglang:v0.5.23
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install "$PACKAGE"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          merge-multiple: true
      - run: |
          python3 -m dgprecompile import shard-*.tar.gz
          python3 -m dgprecompile verify --all-jits --deployments "$DEPLOYMENTS"
          python3 -m dgprecompile export deep-gemm-cache.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: deep-gemm-cache
          path: deep-gemm-cache.tar.gz
