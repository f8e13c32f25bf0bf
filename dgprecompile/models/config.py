"""A model's config, with every value checked as it is read."""

from __future__ import annotations

import json
from typing import Any

from dgprecompile.core.errors import InputError

_MAX_DIMENSION = 1 << 20


def _whole(value: Any) -> Any:
    """Turn a whole float into an int, since some tools write 128 as 128.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Config:
    """A model's config. The values in `text_config`, where multimodal models keep their language model's, win."""

    def __init__(self, data: dict[str, Any], origin: str, quant_file: dict[str, Any] | None = None) -> None:
        self.data, self.origin = data, origin
        self.quant_file = quant_file  # the checkpoint's hf_quant_config.json, as it is
        text = data.get("text_config")
        self.text: dict[str, Any] = text if isinstance(text, dict) else {}

    def get(self, name: str, default: Any = None) -> Any:
        return next((values[name] for values in (self.text, self.data) if values.get(name) is not None), default)

    def error(self, name: str, found: Any, expected: str) -> InputError:
        shown = "missing" if found is None else json.dumps(found)[:80]
        return InputError(
            f"{self.origin}: {name} is {shown}; expected {expected}. Use the model's own config.json, or correct it."
        )

    def size(self, name: str, default: int | None = None, *, least: int = 1, most: int = _MAX_DIMENSION) -> int:
        value = _whole(self.get(name, default))
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, value, f"a whole number within {least}..{most}")
        return value

    def optional_size(self, name: str) -> int:
        return self.size(name, 0, least=0)

    def switch(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.error(name, value, "true or false")
        return bool(value)

    def items(self, name: str, kind: type) -> list[Any]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(type(_whole(item)) is kind for item in value):
            raise self.error(name, value, f"a list of {'names' if kind is str else 'whole numbers'}")
        return [_whole(item) for item in value]

    def overridden(self, changes: dict[str, Any]) -> Config:
        """A copy with an engine's overrides, which reach the language model's values too."""
        nested = changes.get("text_config")
        text = {**self.text, **{name: value for name, value in changes.items() if name in self.text}}
        text.update(nested if isinstance(nested, dict) else {})
        return Config({**self.data, **changes, "text_config": text}, self.origin, self.quant_file)
