# The same as a stream with a hasty watermark. Put `with_panes` in place of `final_values` to see each pane.
steps:
  - read:
      type: csv
      path: ${INPUT:-../data/flights-week.csv.gz}
      event_time: scheduled
      replay: 30m
      clock: departed
  - window:
      fixed: {size: 1h}
      trigger: {watermark: {early: {aligned: {period: 1h}}, late: {count: 1}}}
      mode: retracting
      lateness: 1h
      too_late: drop
  - combine:
      by: [origin]
      fields: {flights: count, total_delay: {sum: dep_delay}, max_delay: {max: dep_delay}}
  - final_values
  - write: {type: csv, path: "-"}
