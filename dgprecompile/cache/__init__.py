"""Stores the artifacts of every JIT and our records of them: in a cache, an archive or a store. It imports no torch."""
