COPY (
    SELECT time_bucket(INTERVAL 1 HOUR, ts) AS window_start, window_start + INTERVAL 1 HOUR AS window_end,
        country, sum(price) AS total
    FROM read_json('${DATA}/events.jsonl')
    WHERE status = 'paid'
    GROUP BY window_start, country
) TO '${OUT}/result.csv' (FORMAT csv);
