"""The entry point that vLLM loads. Installed metadata names this module, so it cannot move."""

from dgprecompile.launch import plugins


def register() -> None:
    plugins.register("vllm")
