"""`tumble` on Bytewax, with one process per worker, connected over the loopback interface."""

import multiprocessing
import socket
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import bytewax.operators as op
from bytewax.dataflow import Dataflow
from bytewax.inputs import DynamicSource, StatelessSourcePartition
from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window
from bytewax.run import cli_main
from bytewax.testing import TestingSink

import spec

EPOCH = datetime.fromtimestamp(0, UTC)

# A worker's seconds by the clock and of CPU, and its rows.
Outcome = tuple[float, float, list[spec.Row]]


class Partition(StatelessSourcePartition):
    def __init__(self, blocks: Iterator[range]) -> None:
        self.blocks = blocks

    def next_batch(self) -> list[tuple[int, int, int]]:
        return [spec.event(index) for index in next(self.blocks)]


class Events(DynamicSource):
    def __init__(self, events: int) -> None:
        self.events = events

    def build(self, _step_id: str, worker: int, workers: int) -> Partition:
        # The clock starts here, once the processes have connected to each other.
        self.started = time.perf_counter(), time.process_time()
        return Partition(spec.blocks(self.events, worker, workers))


def work(events: int, worker: int, addresses: list[str], results: "multiprocessing.Queue[Outcome]") -> None:
    source = Events(events)
    sums: list[tuple[str, tuple[int, int]]] = []
    stream = op.input("events", Dataflow("tumble"), source)
    stream = op.map("amount", stream, lambda e: (str(e[1]), (e[0], 3 * e[2] + 1)))
    stream = op.filter("keep", stream, lambda e: e[1][1] % 5 != 0)
    # Bytewax derives each key's watermark from the data and the system clock, not from the sources.
    # A stopped clock and a wide margin keep it from dropping the slower worker's events.
    clock = EventClock(
        lambda e: EPOCH + timedelta(milliseconds=e[0]),
        wait_for_system_duration=timedelta(minutes=1),
        now_getter=lambda: EPOCH,
        to_system_utc=lambda _: None,
    )
    windower = TumblingWindower(timedelta(milliseconds=spec.WINDOW), align_to=EPOCH)
    windows = fold_window(
        "sum", stream, clock, windower, int, lambda total, e: total + e[1], int.__add__, ordered=False
    )
    op.output("rows", windows.down, TestingSink(sums))
    cli_main(stream.flow(), process_id=worker, addresses=addresses)
    wall, cpu = time.perf_counter() - source.started[0], time.process_time() - source.started[1]
    results.put((wall, cpu, [(n * spec.WINDOW, int(key), total) for key, (n, total) in sums]))


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


if __name__ == "__main__":
    args = spec.arguments("tumble")
    addresses = [free_address() for _ in range(args.workers)]
    results: "multiprocessing.Queue[Outcome]" = multiprocessing.Queue()
    for worker in range(args.workers):
        multiprocessing.Process(target=work, args=(args.events, worker, addresses, results), daemon=True).start()
    walls, cpus, rows = zip(*(results.get(timeout=1800) for _ in addresses), strict=True)
    for process in multiprocessing.active_children():
        process.join()
    spec.report(args.events, max(walls), sum(cpus), [row for part in rows for row in part])
