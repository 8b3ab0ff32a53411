# Flights and miles of each airline, by its name.
steps:
  - read: {type: csv, path: ../data/airlines.csv}
    name: airline
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
  - join: {with: airline, on: carrier, rule: latest, keep_unmatched: true}
  - combine:
      by: {name: "coalesce(airline.name, carrier)"}
      fields: {flights: count, total_distance: {sum: distance}}
  - write: {type: csv, path: "-"}
