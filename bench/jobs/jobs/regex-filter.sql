COPY (
    SELECT id, "user", url
    FROM read_csv('${DATA}/events.csv', types = {ts: 'TIMESTAMP'})
    WHERE regexp_matches(url, '/(books|garden)/item-[0-9]*7[?].*utm_source=(email|social)')
) TO '${OUT}/result.csv' (FORMAT csv);
