"""Runs the tools that are built with a sanitizer."""

import os
import subprocess

from support import build


def run_sanitized(target, *arguments, **variables):
    # Without randomised addresses, which the sanitizers of older compilers cannot all map around.
    command = ["setarch", "-R", build.built(target), *map(str, arguments)]
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
