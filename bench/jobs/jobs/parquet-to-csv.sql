COPY (
    FROM read_parquet('${DATA}/events.parquet')
) TO '${OUT}/result.csv' (FORMAT csv);
