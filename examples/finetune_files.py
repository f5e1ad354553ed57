"""The files of finetune_lm.py: the text that it reads and the checkpoint that it keeps."""

import os
import pickle
import unicodedata
from pathlib import Path
from typing import Any

import torch


class InputError(Exception):
    """Something that the user can put right."""


def read_text(path: Path) -> str:
    """The same string for a file with or without a BOM, and with any line endings."""
    resave = "Save it as plain text in UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8, from line {line}. {resave}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, as UTF-16 and binary files do. {resave}")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return unicodedata.normalize("NFC", text)


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Whenever the process dies, `path` holds the old checkpoint or the new one, whole."""
    unfinished = path.with_suffix(".partial")
    with unfinished.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint of a run with these settings, or None if there is none yet."""
    if not path.exists():
        return None
    afresh = "choose another --output to start afresh"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        saved = {"--fsdp": False} | checkpoint["settings"]  # which older ones lack
    except (RuntimeError, OSError, EOFError, LookupError, TypeError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged, or not this program's: {afresh}.") from None
    changes = [
        f"{name} was {saved.get(name)} and is now {value}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if changes:
        raise InputError(f"{path} is of another run: {'; '.join(changes)}. Undo that, or {afresh}.")
    return checkpoint
