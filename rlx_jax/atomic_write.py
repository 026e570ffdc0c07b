"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which replaces `path` if the block ends well. Links are followed."""
    path = path.resolve()
    # A rename is atomic only within one file system, so the draft goes in the same folder.
    draft = path.with_name(f".rlx-{secrets.token_hex(8)}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        # The error names the user's path, and not the draft's.
        raise type(error)(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # It may be new, or on a drive with no modes.
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
