# This job sums the prices of paid events by hour and country, from CSV.
steps:
  - read: {type: csv, path: "${DATA}/events.csv", event_time: ts}
  - filter: status == "paid"
  - window: {fixed: {size: 1h}}
  - combine: {by: [country], fields: {total: {sum: price}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
