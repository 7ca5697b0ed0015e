groups:
  - name: tdserve
    rules:
      - alert: TdserveMemoryNearlyFull
        # Writes may fill seven eighths of a device's budget, and half of that for metadata.
        expr: >
          tdserve_memory_used_bytes{pool!="metadata"} / tdserve_memory_max_bytes > 0.8
          or tdserve_memory_used_bytes{pool="metadata"} / tdserve_memory_max_bytes > 0.45
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} will soon refuse writes to {{ $labels.pool }}"
      - alert: TdserveCheckpointFailing
        expr: tdserve_checkpoint_failing == 1
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} cannot save; see tdctl status"
      - alert: TdserveLogFailing
        expr: tdserve_log_failing == 1
        annotations:
          summary: "{{ $labels.instance }} refuses writes, since it cannot log them; see tdctl status"
      - alert: TdserveInternalErrors
        expr: rate(tdserve_errors_total{code="INTERNAL"}[5m]) > 0
        annotations:
          summary: "{{ $labels.method }} is failing on {{ $labels.instance }}; see its log"
