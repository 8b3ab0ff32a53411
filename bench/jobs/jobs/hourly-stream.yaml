# This job is hourly-csv.yaml replayed as a stream, so hourly-csv.sql gives its answer.
steps:
  - read: {type: csv, path: "${DATA}/events.csv", event_time: ts, replay: 10m}
  - filter: status == "paid"
  - window: {fixed: {size: 1h}, too_late: fail}
  - combine: {by: [country], fields: {total: {sum: price}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
