"""The entry point that SGLang loads. Installed metadata names this module, so it cannot move."""

from dgprecompile.launch.plugins import register as register
