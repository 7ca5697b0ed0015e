# For Compose and for the chart, which can read only files inside it. docs/monitoring.md explains them.
groups:
  - name: tdserve
    rules:
      # 1 for each process that Prometheus first saw in the last 15 minutes. It counts from then, and
      # not from the start, since a restore may take longer than that. The offset looks at a range,
      # so that one failed scrape does not make an old process new.
      - record: tdserve:new_process
        expr: >
          0 * tdserve_start_time_seconds + 1
          unless tdserve_start_time_seconds == max_over_time(tdserve_start_time_seconds[1d] offset 15m)

      # A server is its job and instance. Other labels, such as a pod's node, may change as it restarts.
      - alert: TdserveRestarted
        expr: >
          tdserve:new_process
          and tdserve_start_time_seconds
              > on (job, instance) group_left ()
              min by (job, instance) (min_over_time(tdserve_start_time_seconds[1d]))
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted, and has lost what was not on disk; see its log"
      - alert: TdserveDown
        # A container that has stopped is no target any more, and so has no `up`.
        expr: >
          up{job="tdserve"} == 0
          or on (job, instance)
          (max_over_time(tdserve_start_time_seconds[1h]) unless on (job, instance) tdserve_start_time_seconds)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, and no other server has its names"

      # increase() misses what failed before a process's first scrape, so for a new process any
      # failure counts.
      - alert: TdserveInternalErrors
        expr: >
          increase(tdserve_failures_total{code="INTERNAL"}[15m]) > 0
          or (tdserve_failures_total{code="INTERNAL"} > 0 and ignoring (code) tdserve:new_process)
        labels: { severity: critical }
        annotations:
          summary: "A call has failed inside {{ $labels.instance }}; see its log"
      - alert: TdserveCallsRefused
        expr: >
          increase(tdserve_failures_total{code=~"RESOURCE_EXHAUSTED|UNAUTHENTICATED|PERMISSION_DENIED"}[15m]) > 0
          or (tdserve_failures_total{code=~"RESOURCE_EXHAUSTED|UNAUTHENTICATED|PERMISSION_DENIED"} > 0
              and ignoring (code) tdserve:new_process)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has refused a call with {{ $labels.code }}; see its log"

      - alert: TdserveMemoryNearlyFull
        # Writes may fill seven eighths of a device's budget, and half of that for metadata.
        expr: >
          tdserve_memory_used_bytes{pool!="metadata"} / tdserve_memory_max_bytes > 0.8
          or tdserve_memory_used_bytes{pool="metadata"} / tdserve_memory_max_bytes > 0.45
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} will soon refuse writes to {{ $labels.pool }}"
      - alert: TdserveCheckpointFailing
        expr: tdserve_checkpoint_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot save; see tdctl status"
      - alert: TdserveLogFailing
        expr: tdserve_log_failing == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses writes, since it cannot log them; see tdctl status"
