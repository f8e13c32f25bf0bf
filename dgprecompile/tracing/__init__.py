"""Records the DeepGEMM calls of a running program, and reads such recordings."""
