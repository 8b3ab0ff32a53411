"""Generates the event log and the products table that the jobs read."""

import hashlib
import sys
from pathlib import Path

import duckdb

SEED = 1

# Each value is a hash of the seed, the row and the column, so the data does not depend on the number of threads.
# An event is at most five minutes out of order, which the streaming job's `replay: 10m` covers.
SCRIPT = """
CREATE MACRO draw(i, col, n) AS (hash((${SEED}::BIGINT << 40) + i * 16 + col) % n::UBIGINT)::BIGINT;
CREATE MACRO pick(i, col, choices) AS choices[1 + draw(i, col, len(choices))];
CREATE MACRO product_code(number) AS printf('P%05d', number);
CREATE MACRO category_of(number) AS pick(number, 0, ['books', 'garden', 'toys', 'music', 'sports', 'kitchen',
    'clothing', 'shoes', 'tools', 'office', 'beauty', 'electronics']);

CREATE TABLE events AS SELECT
    i + 1 AS id,
    TIMESTAMP '2026-03-01' + to_milliseconds(i * 30 * 86400000 // ${ROWS} + draw(i, 1, 300000)) AS ts,
    printf('user-%07d', draw(i, 2, greatest(${ROWS} // 10, 1))) AS "user",
    product_code(item) AS product,
    pick(i, 4, ['US', 'GB', 'DE', 'FR', 'ES', 'IT', 'NL', 'SE', 'PL', 'BR',
        'MX', 'CA', 'AU', 'JP', 'KR', 'IN', 'ID', 'ZA', 'NG', 'TR']) AS country,
    pick(i, 5, ['paid', 'paid', 'paid', 'paid', 'paid', 'paid', 'paid', 'pending', 'refunded', 'failed']) AS status,
    (1 + draw(i, 6, 9))::INTEGER AS quantity,
    (100 + draw(i, 7, 19900)) / 100 AS price,
    printf('https://shop.example.com/%s/item-%d?ref=%08x&utm_source=%s', category_of(item), item,
        draw(i, 8, 4294967296), pick(i, 9, ['search', 'email', 'social', 'direct', 'partner'])) AS url
FROM (SELECT i, draw(i, 3, 50000) AS item FROM range(${ROWS}) AS numbers(i))
ORDER BY id;

CREATE VIEW as_text AS
SELECT * REPLACE (strftime(ts, '%Y-%m-%dT%H:%M:%S.%gZ') AS ts, price::DECIMAL(9, 2) AS price) FROM events;

COPY events TO '${DATA}/events.parquet';
COPY as_text TO '${DATA}/events.csv';
COPY as_text TO '${DATA}/events.csv.gz' (FORMAT csv, COMPRESSION gzip);
COPY as_text TO '${DATA}/events-quoted.csv' (FORCE_QUOTE *);
COPY as_text TO '${DATA}/events.jsonl' (FORMAT json);
COPY (
    SELECT product_code(i) AS product, 'Item ' || i AS name, category_of(i) AS category FROM range(50000) AS numbers(i)
) TO '${DATA}/products.parquet';
"""


def substitute(sql: str, **variables: object) -> str:
    """Replaces each `${NAME}` with its value, which is escaped for use in an SQL string."""
    for name, value in variables.items():
        sql = sql.replace("${" + name + "}", str(value).replace("'", "''"))
    return sql


def generate(cache: Path, rows: int) -> Path:
    """Returns the folder with the files for `rows` events, and writes them unless they are up to date."""
    folder = cache / str(rows)
    stamp = folder / "stamp"
    version = hashlib.sha256(f"{duckdb.__version__} {SEED} {SCRIPT}".encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == version:
        return folder
    print(f"Generating {rows:,} rows in {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    with duckdb.connect() as db:
        db.execute("SET threads=2; SET enable_progress_bar=false")
        db.execute(substitute(SCRIPT, SEED=SEED, ROWS=rows, DATA=folder))
    # The stamp is written last, so that the files of an interrupted run are generated again.
    stamp.write_text(version)
    return folder
