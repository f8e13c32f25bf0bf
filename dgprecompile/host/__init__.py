"""What this machine has: DeepGEMM, nvcc, a GPU, cores and processes. Importing it imports no torch."""
