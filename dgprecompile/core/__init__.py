"""Values that every layer shares. Nothing here looks at the machine."""

__version__ = "0.1.0"
