"""Exports on the Hugging Face Hub, as hf://OWNER/NAME. Only their data is fetched, so none of their code can run."""

import re

from mesh_dalle.errors import UserError

PREFIX = "hf://"
_DATA = ["*.json", "*.safetensors", "*model.ckpt-*.index", "*model.ckpt-*.data-*", "words.txt"]
_fetched: set[str] = set()


def holds(folder: str) -> bool:
    """Whether this process fetched it, and so a stranger wrote it."""
    return any(f"{folder}/".startswith(f"{each}/") for each in _fetched)


def fetch(path: str) -> str:
    """Where hf://OWNER/NAME[@REVISION][/FOLDER] lies in the cache of the Hub's client."""
    from huggingface_hub import snapshot_download, utils

    if not (parts := re.fullmatch(rf"{PREFIX}([\w.-]+/[\w.-]+)(?:@([\w.-]+))?((?:/\w[\w.-]*)*)/?", path)):
        raise UserError(
            f"{path}: write a model on the Hugging Face Hub as hf://OWNER/NAME or hf://OWNER/NAME@REVISION."
        )
    utils.disable_progress_bars()
    try:
        folder = snapshot_download(parts[1], revision=parts[2], allow_patterns=_DATA)
    except Exception as error:  # the hub and its HTTP client each have their own
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot fetch {path} ({reason}). Check the name and the network. If the model is gated or private, set "
            "HF_TOKEN to a token that may read it."
        ) from error
    _fetched.add(folder)
    return folder + parts[3]
