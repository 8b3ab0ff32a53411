COPY (
    SELECT "user", sum(price) AS total
    FROM read_parquet('${DATA}/events.parquet')
    GROUP BY "user"
) TO '${OUT}/result.csv' (FORMAT csv);
