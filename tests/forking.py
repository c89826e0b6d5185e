"""Processes that are cheap to start and to kill: each is forked from one that has imported everything."""

import multiprocessing
import os
import resource
import signal
import sys
from typing import NamedTuple

from ovdu.cli.app import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])
_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


class Moment(NamedTuple):
    """Counted in a command's own steps and not in seconds, so that a failure can be repeated."""

    signal: int
    folder: str
    change: int
    """Of a file or folder under `folder`, counted from 0."""
    calls: int = 0
    """Of functions after that, so that a file may be open and half written."""


class Ending(NamedTuple):
    status: int
    output: str
    changes: list[str]
    """Each path that the command wrote, made, renamed or removed."""


def run_command(arguments, scratch, moment=None, max_file_bytes=None):
    """Run `ovdu` with its cache and its log in the folder `scratch`."""
    scratch.mkdir(parents=True, exist_ok=True)
    process = CONTEXT.Process(
        target=_command, args=(list(map(str, arguments)), scratch, moment, max_file_bytes)
    )
    process.start()
    process.join(300)
    process.kill()
    process.join()
    return Ending(
        process.exitcode, (scratch / "log").read_text(), (scratch / "changes").read_text().splitlines()
    )


def _command(arguments, scratch, moment, max_file_bytes):
    os.environ["OVDU_CACHE"] = str(scratch / "cache")
    sys.argv = ["ovdu", *arguments]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with (scratch / "log").open("w") as log, (scratch / "changes").open("w", buffering=1) as changes:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        if max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        sys.addaudithook(_watcher(changes, moment))
        main()


def _watcher(changes, moment):
    count = calls = 0

    def on_call(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls > moment.calls:
            sys.setprofile(None)
            os.kill(os.getpid(), moment.signal)

    def on_event(event, arguments):
        nonlocal count
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if changes.closed or not (is_write or event in _CHANGES):
            return
        changes.write(f"{arguments[0]}\n")
        if moment and str(arguments[0]).startswith(moment.folder):
            if count == moment.change:
                sys.setprofile(on_call)
            count += 1

    return on_event
