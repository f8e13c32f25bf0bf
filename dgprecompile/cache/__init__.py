"""DeepGEMM's cache folder, and what we keep beside its entries. Nothing here imports torch."""
