"""The entry point that vLLM loads. Installed metadata names this module, so it cannot move."""

from dgprecompile.launch.plugins import register as register
