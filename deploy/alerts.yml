# Prometheus rules. Every API replica reports the whole pool, hence max() and not sum().
groups:
  - name: worldengine
    rules:
      - alert: WorldengineDown
        expr: absent(worldengine_store_up)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: No API replica is being scraped. }
      - alert: WorldengineStoreDown
        expr: min(worldengine_store_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: An API replica cannot reach Redis. }
      - alert: WorldengineStorageFault
        expr: max by (storage, fault) (worldengine_storage_fault) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The {{ $labels.storage }} is {{ $labels.fault }}; see /readyz." }
      - alert: WorldengineDeletionsPending
        expr: max(worldengine_pending_deletions) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: The data of deleted sessions cannot be removed; see the log. }
      - alert: WorldengineNoWorker
        expr: max(worldengine_store_up) == 1 unless max(worldengine_workers{state="ready"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: No worker has a model ready. }
      - alert: WorldengineModelFailed
        expr: max by (model) (worldengine_workers{state="failed"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.model }} did not load; /models says why." }
      - alert: WorldengineQueueing
        expr: max by (model) (worldengine_queue_depth) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Sessions keep waiting for {{ $labels.model }}; add workers." }
      - alert: WorldengineStepsFailing
        expr: max by (worker) (increase(worldengine_worker_events_total{event="step_failed"}[10m])) > 5
        labels: { severity: warning }
        annotations: { summary: "Steps fail on {{ $labels.worker }}; see its log." }
      - alert: WorldengineQuarantine
        expr: max(increase(worldengine_worker_events_total{event="quarantine"}[30m])) > 0
        labels: { severity: warning }
        annotations: { summary: A session crashed several workers and was set aside. }
      - alert: WorldengineServerErrors
        expr: |
          sum(rate(worldengine_http_request_seconds_count{status=~"5..", route!="/readyz"}[5m]))
            / sum(rate(worldengine_http_request_seconds_count[5m])) > 0.02
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Over 2% of requests fail. }
