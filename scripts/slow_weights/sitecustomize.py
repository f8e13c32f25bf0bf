"""Makes both engines' dummy weights take a while to load, as real ones do. It is for the live benchmark."""

import os
import time
from typing import Any

# A rehearsal is given no variable with this prefix, so it does not wait.
SECONDS = os.environ.get("DGPRECOMPILE_BENCHMARK_WEIGHTS_SECONDS")
_LOADERS = {
    "sglang.srt.model_loader.loader": "load_model",
    "vllm.model_executor.model_loader.dummy_loader": "load_weights",
}


def _slowed(load: Any) -> Any:
    def slow(*args: Any, **kwargs: Any) -> Any:
        time.sleep(float(SECONDS or 0))
        return load(*args, **kwargs)

    return slow


def _slow_down(module: Any) -> None:
    from dgprecompile.core.stubs import replace_in

    replace_in(module, f"DummyModelLoader.{_LOADERS[module.__name__]}", _slowed)


if SECONDS:
    from dgprecompile.core.imports import AfterImport

    AfterImport(_LOADERS, _slow_down)
