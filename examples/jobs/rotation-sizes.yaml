# How many rotations there are of each size. As a stream, it is right only because merged ones are retracted.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
      replay: 22h
      clock: departed
  - window:
      sessions: {gap: 12h}
      trigger: {watermark: {early: {aligned: {period: 1h}}, late: {count: 1}}}
      mode: retracting
      too_late: fail
  - combine: {by: [tailnum], fields: {flights: count}}
  - window: global
  - combine: {by: [flights], fields: {rotations: count}}
  - final_values
  - write: {type: csv, path: "-"}
