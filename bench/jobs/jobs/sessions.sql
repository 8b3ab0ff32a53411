COPY (
    WITH flagged AS (
        SELECT "user", ts,
            coalesce(ts >= lag(ts) OVER (PARTITION BY "user" ORDER BY ts) + INTERVAL 30 MINUTE, true) AS is_first
        FROM read_parquet('${DATA}/events.parquet')
    ), numbered AS (
        SELECT "user", ts, sum(is_first::INTEGER) OVER (PARTITION BY "user" ORDER BY ts) AS number
        FROM flagged
    )
    SELECT min(ts) AS window_start, max(ts) + INTERVAL 30 MINUTE AS window_end, "user", count(*) AS events
    FROM numbered
    GROUP BY "user", number
) TO '${OUT}/result.csv' (FORMAT csv);
