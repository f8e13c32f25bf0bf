"""Turns the engines' plugins on. Every process of a server imports this, so it imports little."""

import os


def register() -> None:
    if os.environ.get("DGPRECOMPILE", "").lower() in ("1", "true"):
        from dgprecompile.launch.launcher import patch_engines

        patch_engines()
