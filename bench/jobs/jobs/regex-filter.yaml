# This job writes three columns of the events whose URL matches a regular expression.
steps:
  - read: {type: csv, path: "${DATA}/events.csv"}
  - filter: url.matches("/(books|garden)/item-[0-9]*7[?].*utm_source=(email|social)")
  - select: [id, user, url]
  - write: {type: csv, path: "${OUT}/result.csv"}
