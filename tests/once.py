"""Building a costly folder once in a test run, however many tests and workers ask for it."""

import functools
import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock

VARIABLE = "OVDU_TEST_BUILDS"
"""Names the folder that the workers share. `conftest.py` makes a new one for each run."""


def built_once(key, write):
    """The folder that `write(folder)` filled for the first caller with this `key`. Do not change it."""
    folder = Path(os.environ[VARIABLE], hashlib.sha256(repr(key).encode()).hexdigest()[:16])
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            staging = folder.with_suffix(".unfinished")
            shutil.rmtree(staging, ignore_errors=True)  # left by a caller whose `write` failed
            staging.mkdir()
            write(staging)
            staging.rename(folder)
    return folder


def trained_once(write):
    """Decorates `write(kind, folder, ...)`, so that in a test run each call gets a copy of one model."""

    @functools.wraps(write)
    def copy(kind, folder, *options):
        if VARIABLE not in os.environ:  # a benchmark
            return write(kind, folder, *options)
        original = built_once((write.__module__, kind, options), lambda new: write(kind, new, *options))
        return shutil.copytree(original, folder, dirs_exist_ok=True)

    return copy
