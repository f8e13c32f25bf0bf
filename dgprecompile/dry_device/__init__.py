"""A GPU that runs nothing, on which the real torch and DeepGEMM make their calls."""
