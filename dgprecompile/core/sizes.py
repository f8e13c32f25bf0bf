"""Parses sizes such as 512MiB or 2GB."""

import re


def parse_size(text: str) -> int:
    """A size in bytes. GB is 10^9, and GiB or a bare G is 2^30."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if found is None:
        raise ValueError(f"found {text!r}; expected a size such as 512MiB or 2GB.")
    base = 1000 if found[4] and not found[3] else 1024
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))
