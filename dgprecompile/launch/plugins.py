"""Turns the engines' plugins on. Every process of a server imports this, so it imports little."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from dgprecompile.core.switches import MEND_VARIABLE, ROOT_VARIABLE, is_strict, plugin_is_on, plugin_is_refused


def register_sglang() -> None:
    """SGLang's entry point."""
    _register("sglang")


def register_vllm() -> None:
    """vLLM's entry point."""
    _register("vllm")


def _find_caches(engine: str, asked: bool, expecting: bool) -> None:
    """Point the server at the baked caches. Errors are ignored, since planning meets them too and reports them.

    DeepGEMM's cache goes first, since vLLM's may hold it. With `expecting`, a sidecar may add to them.
    """
    with suppress(Exception):
        from dgprecompile.pipeline import server_folders

        with suppress(Exception):
            if asked:
                server_folders.mend_environment(engine)
        server_folders.lead_to_other_jits(engine, asked, expecting)


@contextmanager
def _monitoring(engine: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        import logging

        cause = f"{type(error).__name__}: {error}"
        logging.getLogger(f"{engine}.dgprecompile").warning("dgprecompile: compiles may not be seen or kept. %s", cause)


@cache  # engines load their plugins more than once
def _set_up(engine: str, on: bool | None) -> None:
    """The monitor's hooks come before the patches that find baked kernels, and the sidecar needs the folders."""
    asked, monitoring = on is not False or bool(os.environ.get(MEND_VARIABLE)), None
    if on or os.environ.get("DGPRECOMPILE_MONITOR"):
        with _monitoring(engine):
            from dgprecompile.launch.monitoring import Monitoring

            monitoring = Monitoring(engine, bool(on))
    if asked or not plugin_is_refused(os.environ):
        _find_caches(engine, asked or bool(os.environ.get(ROOT_VARIABLE)), bool(monitoring and monitoring.has_sidecar))
    if monitoring:
        with _monitoring(engine):
            monitoring.use_caches()


def _register(engine: str) -> None:
    _set_up(engine, on := plugin_is_on(os.environ))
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
