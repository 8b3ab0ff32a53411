# Prometheus alert rules for jobs that are scraped at `--ui`. Suit the limits to your job.
groups:
  - name: panewise
    rules:
      # It also covers a job whose watermark has never moved, or whose first checkpoint is stuck.
      - alert: LastingProblem
        expr: panewise_problem > 0
        for: 10m
        annotations:
          summary: "{{ $labels.step }} has the symptom {{ $labels.symptom }}. Its page says more."
      - alert: WatermarkLags
        expr: time() - min without (step) (panewise_step_watermark_timestamp_seconds) > 600
        for: 5m
        annotations:
          summary: The results of {{ $labels.instance }} are {{ $value | humanizeDuration }} behind. Its page says why.
      - alert: SourceFallsBehind
        expr: panewise_source_lag > 100000 and deriv(panewise_source_lag[10m]) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.step }} reads more slowly than its input grows."
      - alert: CheckpointFailed
        expr: increase(panewise_checkpoint_failures_total[15m]) > 0
        annotations:
          summary: "{{ $labels.instance }} could not store or commit a checkpoint."
      - alert: NoRecentCheckpoint
        expr: time() - panewise_last_checkpoint_timestamp_seconds > 300
        annotations:
          summary: "{{ $labels.instance }} has published no exactly-once output for five minutes."
      - alert: ElementsDropped
        expr: increase(panewise_step_dropped_total[15m]) > 0
        annotations:
          summary: "{{ $labels.step }} drops elements as too late."
