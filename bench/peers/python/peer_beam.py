"""`tumble` on Beam Python's FnApiRunner, as a batch job.

The runner is named because the default one downloads Prism. It stays in one process, and so on one
core, because its multi-process mode listens on every network interface.
"""

import builtins
import time
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import FixedWindows, TimestampedValue
from apache_beam.utils.timestamp import Timestamp

import spec


def generate(worker: int, events: int, workers: int) -> Iterator[Any]:
    for block in spec.blocks(events, worker, workers):
        for millis, key, value in map(spec.event, block):
            yield TimestampedValue((key, value), Timestamp(micros=millis * 1000))


def collect(total: tuple[int, int], window: Any = beam.DoFn.WindowParam) -> None:
    # Beam pickles this function together with its globals, so the list has to live elsewhere.
    vars(builtins)["result_rows"].append((window.start.micros // 1000, *total))


args = spec.arguments("tumble")
rows: list[spec.Row] = []
vars(builtins)["result_rows"] = rows
options = PipelineOptions([], direct_running_mode="in_memory", direct_num_workers=1)
wall, cpu = time.perf_counter(), time.process_time()
with beam.Pipeline(runner=FnApiRunner(), options=options) as pipeline:
    (
        pipeline
        | beam.Create(range(args.workers))
        | beam.FlatMap(generate, args.events, args.workers).with_output_types(tuple[int, int])
        | beam.Map(lambda e: (e[0], 3 * e[1] + 1)).with_output_types(tuple[int, int])
        | beam.Filter(lambda e: e[1] % 5 != 0)
        | beam.WindowInto(FixedWindows(spec.WINDOW // 1000))
        | beam.CombinePerKey(beam.transforms.cy_combiners.SumInt64Fn())
        | beam.Map(collect)
    )
spec.report(args.events, time.perf_counter() - wall, time.process_time() - cpu, rows)
