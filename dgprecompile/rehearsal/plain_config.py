"""Takes the place of a model's own config class, which is remote code. It keeps each value as the file has it.

transformers imports a copy of this file from the rehearsal's checkpoint.
"""

from typing import Any

from transformers import PretrainedConfig


class PlainConfig(PretrainedConfig):  # type: ignore[misc]
    def __init__(self, **values: Any) -> None:
        for name in ("text_config", "vision_config", "audio_config"):
            if isinstance(values.get(name), dict):
                values[name] = PlainConfig(**values[name])
        super().__init__(**values)
