"""Writing a file so that a reader never sees half of it."""

import os
import tempfile
from pathlib import Path


def check_writable(path: Path, flag: str) -> None:
    try:
        if path.exists() and not path.is_file():
            raise _unwritable(path, "not a regular file", flag)
        if path.exists() and not os.access(path, os.W_OK):
            raise _unwritable(path, "read-only", flag)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _unwritable(path, error.strerror, flag) from error


def write_atomically(path: Path, text: str, flag: str) -> None:
    target = path.resolve()  # so that a link stays one
    draft = target.with_name(f".meshccl-{os.getpid()}.tmp")
    try:
        draft.write_text(text)
        draft.replace(target)
    except OSError as error:
        raise _unwritable(path, error.strerror, flag) from error
    finally:
        draft.unlink(missing_ok=True)


def _unwritable(path: Path, cause: str | None, flag: str) -> ValueError:
    return ValueError(f"cannot write {path} ({cause}); give {flag} another file")
