"""Commands that are killed while they write, for `run_builders.start_process`."""

import os
import signal

from run_builders import run_cli_in_directory


def run_until_first_fsync(directory, *arguments):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return run_cli_in_directory(directory, *arguments)
