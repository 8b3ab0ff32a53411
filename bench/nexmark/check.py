#!/usr/bin/env python3
"""Compares the rows of each Nexmark query, on every runner, with DuckDB's answer over the same events."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import duckdb

RUNNERS = ("direct", "microbatch", "streaming")
# A bidder is active for about five seconds, so only the short window cuts their sessions and spans in parts.
WINDOWS = (10_000, 600)

TABLES = """
CREATE TABLE dump AS FROM read_json(getvariable('dump'), columns = {number: 'BIGINT', event: 'JSON'});
CREATE TABLE person AS SELECT unnest(json_transform(event->'Person',
    '{"id": "BIGINT", "name": "TEXT", "city": "TEXT", "state": "TEXT", "date_time": "BIGINT"}')),
    number FROM dump WHERE json_exists(event, 'Person');
CREATE TABLE auction AS SELECT unnest(json_transform(event->'Auction',
    '{"id": "BIGINT", "item_name": "TEXT", "description": "TEXT", "initial_bid": "BIGINT", "reserve": "BIGINT",
      "date_time": "BIGINT", "expires": "BIGINT", "seller": "BIGINT", "category": "BIGINT", "extra": "TEXT"}'))
    FROM dump WHERE json_exists(event, 'Auction');
CREATE TABLE bid AS SELECT unnest(json_transform(event->'Bid',
    '{"auction": "BIGINT", "bidder": "BIGINT", "price": "BIGINT", "channel": "TEXT", "url": "TEXT",
      "date_time": "BIGINT", "extra": "TEXT"}'))
    FROM dump WHERE json_exists(event, 'Bid');
CREATE TABLE timed AS SELECT number, (json_extract(event, '$.*.date_time')[1])::BIGINT AS date_time FROM dump;
CREATE TABLE sale AS SELECT a, b FROM auction a JOIN bid b ON b.auction = a.id
    WHERE b.date_time < a.expires AND b.price >= a.reserve
    QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time, b.bidder) = 1;
CREATE MACRO down(time, size) AS time // size * size;
CREATE MACRO sliding(time, size) AS [down(time, size // 2), down(time, size // 2) - size // 2];
CREATE MACRO rounded(total, n) AS ((2 * total + n) // (2 * n))::BIGINT;
"""

# Each gives its rows as JSON. `$size` is the size of a window in milliseconds.
QUERIES = [
    "SELECT event FROM dump",
    "SELECT to_json(b) FROM (SELECT * REPLACE (price * 89 // 100 AS price) FROM bid) b",
    "SELECT json_array(auction, price) FROM bid WHERE auction % 123 = 0",
    """SELECT json_array(name, city, state, a.id) FROM person p JOIN auction a ON seller = p.id
       WHERE state IN ('or', 'id', 'ca') AND category = 10""",
    """SELECT json_array(start, category, rounded(sum(price), count(*)))
       FROM (SELECT unnest(sliding(a.expires, $size)) AS start, a.category, b.price FROM sale)
       GROUP BY start, category""",
    """SELECT json_array(start, auction, count(*))
       FROM (SELECT unnest(sliding(date_time, $size)) AS start, auction FROM bid)
       GROUP BY start, auction QUALIFY count(*) = max(count(*)) OVER (PARTITION BY start)""",
    """SELECT json_array(a.seller, rounded(sum(b.price) OVER ten, count(*) OVER ten)) FROM sale
       WINDOW ten AS (PARTITION BY a.seller ORDER BY a.expires, a.id ROWS 9 PRECEDING)""",
    "SELECT to_json(bid) FROM bid QUALIFY price = max(price) OVER (PARTITION BY date_time // $size)",
    """SELECT json_array(p.id, name, reserve) FROM person p JOIN auction a
       ON seller = p.id AND p.date_time // $size = a.date_time // $size""",
    "SELECT json_array(a, b) FROM sale",
    """WITH placed AS (
           SELECT date_time, down(date_time, $size) AS start, date_time % 10 AS shard,
               (row_number() OVER (PARTITION BY start, shard ORDER BY number) - 1) // 4000 AS index FROM timed),
       files AS (
           SELECT start, {shard: shard, index: index, is_early: count(*) = 4000, events: count(*),
               latest: max(date_time)} AS file FROM placed GROUP BY start, shard, index)
       SELECT json_array(start, list(file ORDER BY file)) FROM files GROUP BY start""",
    """WITH instants AS (
           SELECT bidder, date_time, count(*) AS n,
               date_time - lag(date_time, 1, 0) OVER (PARTITION BY bidder ORDER BY date_time) >= $size AS opens
           FROM bid GROUP BY bidder, date_time),
       numbered AS (SELECT *, sum(opens::INT) OVER (PARTITION BY bidder ORDER BY date_time) AS session FROM instants)
       SELECT json_array(min(date_time), bidder, sum(n)::BIGINT) FROM numbered GROUP BY bidder, session""",
    """WITH RECURSIVE clocked AS (SELECT bidder, down(date_time, 100) AS clock FROM bid),
       spans(bidder, start) AS (
           SELECT bidder, min(clock) FROM clocked GROUP BY bidder
           UNION ALL
           SELECT bidder, min(clock) FROM spans JOIN clocked USING (bidder)
           WHERE clock >= start + $size GROUP BY bidder)
       SELECT json_array(bidder, count(*)) FROM spans JOIN clocked USING (bidder)
       WHERE clock >= start AND clock < start + $size GROUP BY bidder, start""",
]


def tally(rows: Iterable[str]) -> Counter[str]:
    """How often each row occurs, whatever its spacing and the order of its fields."""
    return Counter(json.dumps(json.loads(row), sort_keys=True) for row in rows)


def run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode != 0:
        sys.exit(f"FAILED: {' '.join(command)}\n{done.stderr}")
    return done.stdout


def agrees(command: list[str], expected: Counter[str]) -> bool:
    actual = tally(run(command).splitlines())
    if actual != expected:
        print(f"FAILED: {' '.join(command)}", file=sys.stderr)
        for kind, rows in (("missing", expected - actual), ("unexpected", actual - expected)):
            print(f"  {rows.total()} {kind}", *list(rows)[:3], sep="\n    ", file=sys.stderr)
    return actual == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of panewise-nexmark")
    parser.add_argument("--events", type=int, default=120_000, help="default: %(default)s")
    parser.add_argument("--parallelism", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    program = [args.binary, f"--events={args.events}", f"--parallelism={args.parallelism}"]

    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute("SET enable_progress_bar = false")
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "events.jsonl"
        dump.write_text(run([*program, "events"]))
        db.execute("SET VARIABLE dump = ?", [str(dump)])
        db.execute(TABLES)

    outcomes: list[bool] = []
    for query, sql in enumerate(QUERIES):
        for size in WINDOWS if "$size" in sql else WINDOWS[:1]:
            expected = tally(row for (row,) in db.execute(sql.replace("$size", str(size))).fetchall())
            if not expected:
                sys.exit(f"FAILED: the answer to query {query} is empty; give more --events")
            command = [*program, str(query), "--rows", f"--window={size}"]
            outcomes += [agrees([*command, f"--runner={runner}"], expected) for runner in RUNNERS]
            print(f"query {query}, --window {size}: {expected.total():,} rows", flush=True)
    print(f"nexmark: {outcomes.count(True)} passed, {outcomes.count(False)} failed")
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
