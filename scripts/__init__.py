"""Benchmarks and stress tests. Run them from the project's folder, as `python -m scripts.NAME`."""
