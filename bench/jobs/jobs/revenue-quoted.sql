COPY (
    SELECT time_bucket(INTERVAL 1 DAY, ts) AS window_start, window_start + INTERVAL 1 DAY AS window_end,
        status, avg(price * quantity) AS mean_revenue, max(price * quantity) AS max_revenue
    FROM read_csv('${DATA}/events-quoted.csv', types = {ts: 'TIMESTAMP'})
    GROUP BY window_start, status
) TO '${OUT}/result.csv' (FORMAT csv);
