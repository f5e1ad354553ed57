"""Reads the text file of an example, and writes and reads the checkpoint of finetune_lm.py."""

import pickle
import stat
import unicodedata
import zipfile
from pathlib import Path
from typing import Any

import torch
from boltons.fileutils import atomic_save


class InputError(Exception):
    """A problem that the user can fix. The program prints its message without a traceback."""


def read_text(path: Path) -> str:
    """Read a UTF-8 file. A byte order mark, line endings and composed accents change nothing."""
    remedy = "Save it as plain text in UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (see byte {error.start}). {remedy}") from None
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes, as UTF-16 and binary files do. {remedy}")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file that has text in it.")
    return unicodedata.normalize("NFC", text)


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Replace `path` atomically, so that a killed run leaves the old checkpoint or the new one."""
    with atomic_save(str(path), overwrite_part=True) as file:
        torch.save(checkpoint, file)


def check_archive(path: Path) -> None:
    """Raise if the zip archive that torch.save wrote has changed. torch.load does not check it."""
    with zipfile.ZipFile(path) as archive:
        if (name := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{name} fails its checksum")
        for member in archive.infolist():
            # No checksum covers this flag, and torch would leave such a tensor uninitialized.
            if member.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return the checkpoint, or None if there is none yet. Refuse a damaged or foreign one."""
    if not path.exists():
        return None
    remedy = "To start a new run, choose another --output."
    try:
        check_archive(path)
    except Exception as error:  # zipfile raises errors of many types for a damaged header
        raise InputError(
            f"{path} is damaged or unreadable ({error}). Restore it from a copy. {remedy}"
        ) from None
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        saved = {"--fsdp": False} | checkpoint["settings"]  # older checkpoints lack --fsdp
    except (RuntimeError, ValueError, LookupError, TypeError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged, or comes from another program. {remedy}") from None
    changes = [
        f"{name} was {saved.get(name)} and is now {value}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if changes:
        raise InputError(
            f"{path} was saved with other settings: {'; '.join(changes)}. To resume, use the "
            f"saved settings. {remedy}"
        )
    return checkpoint
