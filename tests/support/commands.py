"""Runs the `meshccl` command in this process, which spares an import of torch."""

import contextlib
import io
from unittest import mock

from meshccl import _cli


def meshccl_command(*arguments, status=0):
    """Its output, or its error if it is to fail."""
    output, error = io.StringIO(), io.StringIO()
    exit_status = 0
    with (
        mock.patch("sys.argv", ["meshccl", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(error),
    ):
        try:
            _cli.main()
        except SystemExit as stop:
            exit_status = stop.code
    assert exit_status == status, error.getvalue()
    return output.getvalue() if status == 0 else error.getvalue()
