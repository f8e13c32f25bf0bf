"""Turns the engines' plugins on. Every process of a server imports this, so it imports little."""

import os
from contextlib import suppress

from dgprecompile.core.switches import MEND_VARIABLE, ROOT_VARIABLE, is_strict, plugin_is_on, plugin_is_refused


def register_sglang() -> None:
    """SGLang's entry point."""
    _register("sglang")


def register_vllm() -> None:
    """vLLM's entry point."""
    _register("vllm")


def _register(engine: str) -> None:
    on = plugin_is_on(os.environ)
    if not plugin_is_refused(os.environ) or os.environ.get(MEND_VARIABLE):
        with suppress(Exception):  # planning meets the same trouble, and reports it
            from dgprecompile.pipeline import server_folders

            server_folders.lead_to_other_jits(engine)
            if on is not False or os.environ.get(MEND_VARIABLE) or os.environ.get(ROOT_VARIABLE):
                server_folders.mend_environment(engine)
    if on is False:
        return
    try:
        if on is None:
            raise ValueError(f"DGPRECOMPILE is {os.environ['DGPRECOMPILE']!r}; expected 1 or 0.")
        from dgprecompile.launch.patching import patch_engine

        patch_engine(engine)
    except Exception as error:
        import logging

        cause = f"{type(error).__name__}: {error}"
        if is_strict():  # SGLang would log any Exception, and go on
            raise SystemExit(
                f"dgprecompile: the plugin cannot start, and DGPRECOMPILE_STRICT is set. {cause}"
            ) from error
        os.environ.update(
            {"DGPRECOMPILE": "0", MEND_VARIABLE: "1"}
        )  # or each of the server's other processes would say the same
        logger = logging.getLogger(f"{engine}.dgprecompile")
        logger.warning("dgprecompile: falling back to the engine's own warm-up. %s", cause)
