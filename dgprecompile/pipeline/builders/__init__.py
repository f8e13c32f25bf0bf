"""Adds to a cache what it lacks. DeepGEMM's kernels can be listed, and the other JITs' can only be observed."""
