"""Finds the config that `--model` names. Only its two JSON files are ever fetched, and no model code is run."""

import os
import re
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.text_files import parse_json, read_bytes
from dgprecompile.models.builtin import BUILT_IN
from dgprecompile.models.config import Config

_QUANT_FILE = "hf_quant_config.json"
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_INSTEAD = "or give --model a folder or a copy of its config.json"


def load_config(model: str, revision: str | None = None) -> Config:
    """Load a config from a path, the built-in models or the Hub.

    A path wins over a name. A built-in name needs no network, unless a revision is asked for.
    """
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        path /= "config.json"
    elif not (model and os.path.lexists(path)):
        built_in = {name.lower(): data for name, data in BUILT_IN.items()}.get(model.lower())
        if built_in and revision is None:
            return Config(built_in, model)
        if not _HUB_ID.fullmatch(model) or model.endswith(".json"):
            raise InputError(f"found no file or folder {model!r}; expected a model's folder, its config, or a Hub id.")
        config = _read(_download(model, revision))
        return Config(config.data, config.origin, _download_quant_file(model, revision, config))
    # A file of another name may share its folder with other models' files.
    beside = path.parent / _QUANT_FILE
    config = _read(path)
    if path.name == "config.json" and os.path.lexists(beside):
        config.quant_file = _read(beside, _QUANT_FILE).data
    elif _is_modelopt_without_details(config):
        raise InputError(
            f"{path} is of a ModelOpt checkpoint, and does not say how it is quantized; expected a {_QUANT_FILE} "
            "beside it. Give --model a folder with both that file and config.json."
        )
    return config


def _section(config: Config) -> Any:
    return config.get("quantization_config") or config.get("compression_config")


def _is_modelopt_without_details(config: Config) -> bool:
    section = _section(config)
    if not (isinstance(section, dict) and str(section.get("quant_method")).lower().startswith("modelopt")):
        return False
    return not {"quant_algo", "quantization", "config_groups"} & section.keys()


def _read(path: Path, name: str = "config.json") -> Config:
    return Config(parse_json(read_bytes(path, f"a model's {name}"), str(path)), str(path))


def _download_quant_file(model: str, revision: str | None, config: Config) -> dict[str, Any] | None:
    """Fetch hf_quant_config.json, which most checkpoints lack.

    A failure matters only where the config does not say how the model is quantized.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    needed = not _section(config) or _is_modelopt_without_details(config)
    try:
        path = Path(hf_hub_download(model, _QUANT_FILE, revision=revision))
    except errors.LocalEntryNotFoundError:
        if needed and try_to_load_from_cache(model, _QUANT_FILE, revision=revision) is None:
            raise InputError(
                f"the config of {model} does not say how it is quantized, its {_QUANT_FILE} is not in the local Hub "
                "cache, and the Hub is offline. Run this once with the Hub in reach, or give --model a folder with "
                "config.json and, if the checkpoint has one, that file."
            ) from None
        return None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError):
        return None
    except Exception as error:
        if not needed:
            return None
        reason = " ".join(str(error).split())[:200]
        raise SetupError(f"could not fetch {_QUANT_FILE} of {model} ({reason}). Try again, {_INSTEAD}.") from None
    return _read(path, _QUANT_FILE).data


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated on the Hub. Accept its terms and set HF_TOKEN, {_INSTEAD}.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{model} has no revision {revision!r} on the Hub. Check --revision.") from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"{model} is not a local path, is not in the local Hub cache, and the Hub is offline or refuses it. "
            f"Check the name and the connection, {_INSTEAD}."
        ) from None
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{model} is not a local path, and the Hub has no config.json under that name. "
            f"Check the name, set HF_TOKEN if it is private, {_INSTEAD}."
        ) from None
    except Exception as error:  # its HTTP client, and so that client's errors, differ between releases
        reason = " ".join(str(error).split())[:200]
        raise SetupError(f"could not fetch the config of {model} ({reason}). Try again, {_INSTEAD}.") from None
