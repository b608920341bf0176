"""Finding a `tokenizers` tokenizer, and its special tokens, in a file, a folder or on the hub."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from spdl_nodes.io import FormatError
from spdl_nodes.io._extras import require

_FILE = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OTHER_FORMATS = "For another format, pass transformers.AutoTokenizer.from_pretrained(...)."

#: Gives the path of a file that belongs to the tokenizer, if there is one.
Finder = Callable[[str], Path | None]


def load(source: str | os.PathLike[str], revision: str | None) -> tuple[Any, dict[str, int]]:
    """Return the tokenizer, and the ids of "eos" and "pad" as far as its files name them."""
    tokenizers = require("tokenizers", "text")
    path = Path(source).expanduser()
    file: Path | None = path
    find: Finder
    if path.is_dir():
        find = partial(_in_folder, path)
        file = find(_FILE)
    elif path.exists():  # Under another name, it may share its folder with other tokenizers.
        find = partial(_in_folder, path.parent) if path.name == _FILE else lambda _: None
    elif _is_hub_name(source):
        find = partial(_on_hub, str(source), revision)
        file = find(_FILE)
    else:
        raise FileNotFoundError(f"there is no tokenizer file or folder {str(path)!r}")
    if file is None:
        raise FileNotFoundError(f"{str(source)!r} has no {_FILE}. {_OTHER_FORMATS}")
    data = file.read_bytes()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise FormatError(f"{file} is not a `tokenizers` file: {error}. {_OTHER_FORMATS}") from None
    return tokenizer, _special_ids(tokenizer, find)


def _is_hub_name(source: Any) -> bool:
    if not isinstance(source, str) or source.endswith((".json", ".model", ".txt")):
        return False
    return _HUB_NAME.fullmatch(source) is not None


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _on_hub(repository: str, revision: str | None, name: str) -> Path | None:
    hub = require("huggingface_hub", "text")
    errors = require("huggingface_hub.errors", "text")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        # Offline, a file that the cache lacks is a `LocalEntryNotFoundError`.
        unreachable = name == _FILE and isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        error.add_note(
            f"{repository!r} is no local file or folder, so it was taken for a hub name."
        )
        raise


def _special_ids(tokenizer: Any, find: Finder) -> dict[str, int]:
    ids: dict[str, int] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        if len(ids) == 2 or (file := find(name)) is None:
            continue
        try:
            config = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise FormatError(f"{file} is not a JSON object: {error}") from None
        for role in ("eos", "pad"):
            token, number = config.get(f"{role}_token"), config.get(f"{role}_token_id")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                number = tokenizer.token_to_id(token)
            if isinstance(number, int) and number >= 0:
                ids.setdefault(role, number)
    return ids
