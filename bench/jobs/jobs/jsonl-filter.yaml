# This job copies the paid events with a price above 100 from JSON Lines to JSON Lines.
steps:
  - read: {type: jsonl, path: "${DATA}/events.jsonl"}
  - filter: status == "paid" && price > 100
  - write: {type: jsonl, path: "${OUT}/result.jsonl"}
