"""The files of a model that a rehearsal gives the engine."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.models.config import Config


class Checkpoint(NamedTuple):
    """A model without its weights, tokenizer or code."""

    name: str
    config: Config

    @property
    def files(self) -> dict[str, Any]:
        quant = {"hf_quant_config.json": self.config.quant_file} if self.config.quant_file else {}
        return {"config.json": self.config.data, **quant}

    def write(self, parent: Path, plain: bool) -> str:
        """Write the checkpoint without its `auto_map`, so no remote code is looked for. `plain` adds our own class."""
        # Engines go by the folder's name for some models.
        folder = parent / (re.sub(r"[^\w.-]", "_", os.path.basename(self.name.rstrip("/"))).strip(".") or "model")
        folder.mkdir(parents=True, exist_ok=True)
        files = json.loads(json.dumps(self.files), object_hook=_without_code)
        if plain:
            shutil.copy(Path(__file__).with_name("plain_config.py"), folder)
            files["config.json"]["auto_map"] = {"AutoConfig": "plain_config.PlainConfig"}
        for name, data in files.items():
            (folder / name).write_text(json.dumps(data))
        return str(folder)


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != "auto_map"}
