# Flights of each carrier in the last 24 hours, every 6 hours.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
  - window: {sliding: {size: 24h, period: 6h}}
  - combine: {by: [carrier], fields: {flights: count}}
  - write: {type: csv, path: "-"}
