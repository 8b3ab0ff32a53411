# Flights and delays for each airport and day of New York's calendar.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
  - window: {calendar: {unit: day, zone: America/New_York}}
  - combine: {by: [origin], fields: {flights: count, total_delay: {sum: dep_delay}}}
  - write: {type: csv, path: "-"}
