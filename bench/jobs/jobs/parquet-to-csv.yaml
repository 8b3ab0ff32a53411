# This job converts Parquet to CSV.
steps:
  - read: {type: parquet, path: "${DATA}/events.parquet"}
  - write: {type: csv, path: "${OUT}/result.csv"}
