# Each aircraft's runs of flights with less than 12 hours between them.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
  - window: {sessions: {gap: 12h}}
  - combine: {by: [tailnum], fields: {flights: count, total_distance: {sum: distance}}}
  - write: {type: csv, path: "-"}
