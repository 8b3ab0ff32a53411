#!/usr/bin/env python3
"""Measures the ratios in docs/performance.md that set Panewise against itself. The settings take turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

RELEASE = Path(__file__).resolve().parent.parent / "target/release"
RUNNERS = ("streaming", "microbatch")
PAGE = "127.0.0.1:18090"


@dataclass
class Run:
    rate: float
    peak_mib: int
    checksum: str


def job(workload: str, millions: int, workers: int = 2, program: str = "bench") -> str:
    return f"panewise-{program} {workload} --events {millions}000000 --workers {workers}"


def with_checkpoints(base: str) -> list[str]:
    return [base, f"{base} --checkpoint-dir state --checkpoint-interval 1s"]


# Each list is a base, and the settings that are compared with it.
FIGURES = {
    "cores": [
        [job("tumble", 300, 1), job("tumble", 300, 2), job("tumble", 300, 64)],
        [job("skewed", 300, 1), job("skewed", 300, 2)],
    ],
    "rich": [[job("tumble", 400), job("rich", 100), job("rich-replayed", 30)]],
    "checkpoints": [with_checkpoints(job("tumble", 600)), with_checkpoints(job("sessions", 50))],
    "page": [[job("tumble", 800), f"{job('tumble', 800)} --ui {PAGE}"]],
    "memory": [
        [f"{job(workload, millions, program='stress')} --memory-limit {limit}" for limit in ("64GiB", "1GiB")]
        for workload, millions in (("big-group", 60), ("one-group", 20), ("many-keys", 40))
    ],
}


def run(command: str, runner: str) -> Run:
    program, *arguments = command.split()
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [RELEASE / program, *arguments, "--runner", runner], cwd=folder, stdout=subprocess.PIPE
        )
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    result = json.loads(output)
    return Run(result["events"] / result["seconds"], usage.ru_maxrss // 1024, result["checksum"])


def compare(commands: list[str], runner: str, runs: int) -> None:
    rounds = [[run(command, runner) for command in commands] for _ in range(runs)]
    for position, command in enumerate(commands):
        own = [turn[position] for turn in rounds]
        rate = statistics.median(each.rate for each in own) / 1e6
        ratios = sorted(turn[position].rate / turn[0].rate for turn in rounds)
        print(
            f"{command} --runner {runner}: {rate:.3g} million a second, {statistics.median(ratios):.2f} of the first "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f}), {max(each.peak_mib for each in own)} MiB",
            flush=True,
        )
        is_same_job = command.split()[:4] == commands[0].split()[:4]
        if is_same_job and any(each.checksum != rounds[0][0].checksum for each in own):
            sys.exit("the results differ")


@contextmanager
def browser() -> Iterator[None]:
    """Keeps Chromium on the page, which follows whichever job is at its address."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        first = subprocess.Popen([RELEASE / "panewise-bench", *job("tumble", 100000).split()[1:], "--ui", PAGE])
        flags = ["--headless", "--disable-gpu", "--remote-debugging-port=0", "--window-size=1360,1000"]
        flags += [f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        chromium = subprocess.Popen(["chromium", *flags, f"http://{PAGE}/"], stderr=subprocess.DEVNULL)
        try:
            time.sleep(15)
            first.kill()
            first.wait()
            yield
        finally:
            first.kill()
            chromium.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--runner", choices=RUNNERS, help="default: both")
    args = parser.parse_args()
    with browser() if args.figure == "page" else nullcontext():
        for commands in FIGURES[args.figure]:
            for runner in [args.runner] if args.runner else RUNNERS:
                compare(commands, runner, args.runs)


if __name__ == "__main__":
    main()
