COPY (
    SELECT category, sum(price) AS total
    FROM read_parquet('${DATA}/events.parquet')
    JOIN read_parquet('${DATA}/products.parquet') USING (product)
    GROUP BY category
) TO '${OUT}/result.csv' (FORMAT csv);
