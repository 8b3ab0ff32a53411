"""Compares two result files as multisets of rows."""

from pathlib import Path

import duckdb

# DuckDB adds doubles and Panewise adds decimals, so their sums differ in the last digits.
RELATIVE_TOLERANCE = 1e-9
DOUBLES = {"price", "total", "mean_revenue", "max_revenue"}
TYPES = {
    **dict.fromkeys(DOUBLES, "DOUBLE"),
    **dict.fromkeys(("ts", "window_start", "window_end"), "TIMESTAMP"),
}


def load(db: duckdb.DuckDBPyConnection, table: str, path: Path) -> list[str]:
    """Loads a result file into a sorted table, and returns the names of its columns in the order of sorting."""
    if path.suffix == ".csv":
        source = db.read_csv(str(path), header=True, all_varchar=True)
    else:
        source = db.read_json(str(path))
    # Doubles are sorted last, so that a rounding error cannot reorder rows that have different keys.
    columns = sorted(source.columns, key=lambda name: (name in DOUBLES, name))
    casts = ", ".join(f'"{name}"::{TYPES.get(name, "TEXT")} AS "{name}"' for name in columns)
    source.select(casts).order("ALL").create(table)
    return columns


def differs(column: str) -> str:
    """Returns an SQL condition that is true if the two tables disagree in the column."""
    actual, expected = f'actual."{column}"', f'expected."{column}"'
    condition = f"{actual} IS DISTINCT FROM {expected}"
    if column in DOUBLES:
        condition += f" AND coalesce(abs({actual} - {expected}) > {RELATIVE_TOLERANCE} * abs({expected}), true)"
    return f"({condition})"


def difference(actual: Path, expected: Path) -> str | None:
    """Describes how Panewise's result differs from DuckDB's, or returns None if they agree."""
    with duckdb.connect() as db:
        db.execute("SET threads=2; SET enable_progress_bar=false")
        columns = load(db, "actual", actual)
        expected_columns = load(db, "expected", expected)
        if columns != expected_columns:
            return f"Panewise wrote the columns {columns}, and DuckDB wrote {expected_columns}"
        rows, expected_rows = len(db.table("actual")), len(db.table("expected"))
        if rows != expected_rows:
            return f"Panewise wrote {rows:,} rows, and DuckDB wrote {expected_rows:,}"
        condition = " OR ".join(differs(column) for column in columns)
        pair = db.execute(
            f"SELECT actual::TEXT, expected::TEXT FROM actual POSITIONAL JOIN expected WHERE {condition} LIMIT 1"
        ).fetchone()
        if pair is not None:
            return f"Panewise wrote {pair[0]} where DuckDB wrote {pair[1]}"
        return None
