# This job computes the mean and greatest revenue by day and status, from CSV with quoted fields.
steps:
  - read: {type: csv, path: "${DATA}/events-quoted.csv", event_time: ts}
  - compute: {revenue: price * quantity}
  - window: {fixed: {size: 1d}}
  - combine: {by: [status], fields: {mean_revenue: {mean: revenue}, max_revenue: {max: revenue}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
