"""The parts of README.md that the Python peers need."""

import argparse
import json
from collections.abc import Iterator, Sequence

MASK = 2**64 - 1
START = 1_704_067_200_000
BLOCK = 4096
WINDOW = 10_000
KEYS = 10_000

Row = Sequence[int | str]


def mix(x: int) -> int:
    z = (x + 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
    return z ^ (z >> 31)


def event(index: int) -> tuple[int, int, int]:
    """Returns (time, key, value)."""
    h = mix(index)
    return START + index // 100 - (h & 1023), ((h >> 32) * KEYS) >> 32, (h >> 10) & 1023


def blocks(events: int, worker: int, workers: int) -> Iterator[range]:
    for first in range(worker * BLOCK, events, workers * BLOCK):
        yield range(first, min(events, first + BLOCK))


def fnv(text: str) -> int:
    h = 0xCBF29CE484222325
    for byte in text.encode():
        h = ((h ^ byte) * 0x100000001B3) & MASK
    return h


def row_hash(row: Row) -> int:
    h = 0
    for field in row:
        h = mix(h ^ (fnv(field) if isinstance(field, str) else field))
    return h


def arguments(*workloads: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("--events", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--input")
    args = parser.parse_args()
    if args.workload not in workloads:
        parser.exit(3, f"unsupported workload: {args.workload}\n")
    return args


def report(events: int, seconds: float, cpu_seconds: float, rows: Sequence[Row]) -> None:
    checksum = sum(map(row_hash, rows)) & MASK
    result = {"events": events, "seconds": seconds, "rows": len(rows), "checksum": f"{checksum:016x}"}
    print(json.dumps({**result, "cpu_seconds": cpu_seconds}))
