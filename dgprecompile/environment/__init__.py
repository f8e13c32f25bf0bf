"""What this machine has: DeepGEMM, a compiler, cores and memory. Nothing here imports torch."""
