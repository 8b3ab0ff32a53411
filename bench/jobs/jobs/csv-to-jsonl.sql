COPY (
    FROM read_csv('${DATA}/events.csv', all_varchar = true)
) TO '${OUT}/result.jsonl' (FORMAT json);
