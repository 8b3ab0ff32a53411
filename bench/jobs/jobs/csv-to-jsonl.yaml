# This job converts CSV to JSON Lines. Every field stays text, as it does in the SQL.
steps:
  - read: {type: csv, path: "${DATA}/events.csv"}
  - write: {type: jsonl, path: "${OUT}/result.jsonl"}
