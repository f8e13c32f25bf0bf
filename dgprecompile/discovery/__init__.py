"""Asks the installed DeepGEMM which cache entries each M of each shape leads to."""
