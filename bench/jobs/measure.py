"""Runs a command, and prints its wall time in seconds and its peak resident memory in bytes.

On Linux, a child's peak memory starts from its parent's. This script therefore runs as a small process of its own,
so that DuckDB's memory is not charged to Panewise.
"""

import os
import sys
import time


def main() -> int:
    command = sys.argv[1:]
    start = time.perf_counter()
    # The command's standard output goes to standard error, which leaves standard output for the two figures.
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(pid, 0)
    seconds = time.perf_counter() - start
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    print(seconds, usage.ru_maxrss * bytes_per_unit)
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
