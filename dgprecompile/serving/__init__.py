"""Around a running server: its environment, the monitor of misses, and the recorder of calls."""
