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


def _find_caches(engine: str, asked: bool) -> None:
    """Point the server at the baked caches. Errors are ignored, since planning meets them too and reports them.

    DeepGEMM's cache goes first, since vLLM's may hold it.
    """
    with suppress(Exception):
        from dgprecompile.pipeline import server_folders

        with suppress(Exception):
            if asked:
                server_folders.mend_environment(engine)
        server_folders.lead_to_other_jits(engine, asked)


def _register(engine: str) -> None:
    on = plugin_is_on(os.environ)
    asked = on is not False or bool(os.environ.get(MEND_VARIABLE))
    if asked or not plugin_is_refused(os.environ):
        _find_caches(engine, asked or bool(os.environ.get(ROOT_VARIABLE)))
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
        # Otherwise each of the server's other processes would say the same.
        os.environ.update({"DGPRECOMPILE": "0", MEND_VARIABLE: "1"})
        logger = logging.getLogger(f"{engine}.dgprecompile")
        logger.warning("dgprecompile: falling back to the engine's own warm-up. %s", cause)
