COPY (
    SELECT time_bucket(INTERVAL 1 DAY, ts) AS window_start, window_start + INTERVAL 1 DAY AS window_end,
        count(DISTINCT "user") AS users
    FROM read_parquet('${DATA}/events.parquet')
    GROUP BY window_start
) TO '${OUT}/result.csv' (FORMAT csv);
