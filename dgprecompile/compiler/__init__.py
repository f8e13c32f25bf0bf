"""Turns kernel sources into cubins, on every core."""
