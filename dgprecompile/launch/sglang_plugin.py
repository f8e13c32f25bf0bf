"""The entry point that SGLang loads. Installed metadata names this module, so it cannot move."""

from dgprecompile.launch import plugins


def register() -> None:
    plugins.register("sglang")
