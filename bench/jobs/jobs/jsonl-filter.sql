COPY (
    FROM read_json('${DATA}/events.jsonl')
    WHERE status = 'paid' AND price > 100
) TO '${OUT}/result.jsonl' (FORMAT json);
