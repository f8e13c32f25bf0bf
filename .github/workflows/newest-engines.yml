# Runs a small bake, a rehearsal and the plugin on the newest release of each engine. It needs no GPU.
# A new release can fail this with no change here, so it is on a schedule and is no part of .ci/run.
name: newest-engines

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        engine: [sglang, vllm]
    # For nvcc and g++.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    env:
      ENGINE: ${{ matrix.engine }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y python3-dev python3-venv
      - run: python3 -m venv /opt/tools && /opt/tools/bin/pip install .
      - run: /opt/tools/bin/python -m scripts.check_releases "$ENGINE" --record
      # Commit these two files to make the release a tested one.
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tested-${{ matrix.engine }}
          path: |
            dgprecompile/engines/tested.txt
            docs/tested.md
