# This job counts the distinct users of each day.
steps:
  - read: {type: parquet, path: "${DATA}/events.parquet", event_time: ts}
  - window: {fixed: {size: 1d}}
  - combine: {fields: {users: {count_distinct: user}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
