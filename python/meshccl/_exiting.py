"""Closes the groups that a process has not destroyed when it ends."""

import atexit
import multiprocessing.util
import os
import threading
import time

from meshccl._loader import native

_SECONDS_TO_WAKE = 0.1
_processes_with_groups: set[int] = set()


def register() -> None:
    atexit.register(_close)


def note_new_group() -> None:
    # A worker that multiprocessing has forked runs no atexit handlers, and its peers would take it
    # for killed.
    if os.getpid() not in _processes_with_groups and multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_unless_in_use, exitpriority=0)
    _processes_with_groups.add(os.getpid())


def _has_other_threads(*, daemon: bool) -> bool:
    own = threading.current_thread()
    return any(thread is not own and thread.daemon == daemon for thread in threading.enumerate())


def _close_unless_in_use() -> None:
    if not _has_other_threads(daemon=False):  # which are joined only after this
        native.close_all_groups()


def _close() -> None:
    native.close_all_groups()
    # Closing ends the calls of daemon threads, and one that came back to an interpreter that is
    # already gone would abort the process.
    if os.getpid() in _processes_with_groups and _has_other_threads(daemon=True):
        time.sleep(_SECONDS_TO_WAKE)
