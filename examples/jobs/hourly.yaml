# Flights and delays for each airport and hour.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
  - filter: origin != ""
  - window: {fixed: {size: 1h}}
  - combine:
      by: [origin]
      fields: {flights: count, total_delay: {sum: dep_delay}, max_delay: {max: dep_delay}}
  - write: {type: csv, path: "-"}
