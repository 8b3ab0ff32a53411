# This job sums the prices of each user's events.
steps:
  - read: {type: parquet, path: "${DATA}/events.parquet"}
  - combine: {by: [user], fields: {total: {sum: price}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
