# This job counts the events in each user's session windows.
steps:
  - read: {type: parquet, path: "${DATA}/events.parquet", event_time: ts}
  - window: {sessions: {gap: 30m}}
  - combine: {by: [user], fields: {events: count}}
  - write: {type: csv, path: "${OUT}/result.csv"}
