# An alert is critical if spans are being lost, or if an incident would go unreported.
# docs/guides/operations.md says what to do about each failure.
groups:
  - name: fleetlens
    rules:
      - alert: FleetlensRefusingSpans
        expr: 'sum(rate(fleetlens_otlp_requests_total{SCOPE, outcome="unavailable"}[2m])) > 0'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Collectors are refusing requests. Senders drop spans when they run out of retries.
      - alert: FleetlensAnalyticsStopped
        expr: 'vector(REPLICAS) > 0 unless (sum(fleetlens_slots{SCOPE}) >= 256 and sum(fleetlens_leader{SCOPE}) >= 1)'
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Some runs are not being analysed, or no analytics replica is sending alerts.
      - alert: FleetlensAnalyticsMissing
        expr: '(count(fleetlens_job_failures_total{SCOPE, stage="lease"}) or vector(0)) < REPLICAS'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An analytics replica is not running. The other replicas, if there are any, do its work.
      - alert: FleetlensSpoolNotLoading
        expr: 'fleetlens_lag_seconds{SCOPE, stage="spool"} > 300'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.pod }} has spans queued on disk that are not reaching ClickHouse.'
      - alert: FleetlensDown
        expr: 'up{SCOPE} == 0'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pod }} cannot be scraped.'
      - alert: FleetlensJobFailing
        expr: 'increase(fleetlens_job_failures_total{SCOPE}[2m]) > 0'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.stage }} job in {{ $labels.pod }} keeps failing. Its log gives the cause.'
      - alert: FleetlensJobStalled
        expr: 'fleetlens_job_stalled{SCOPE} > 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.stage }} job in {{ $labels.pod }} has been failing or stuck for too long.'
      - alert: FleetlensDataDamaged
        expr: 'max by (place) (fleetlens_damaged_files{SCOPE}) > 0'
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'Damaged data in {{ $labels.place }} was set aside. The Fleetlens front page shows how much.'
      - alert: FleetlensBehind
        expr: 'fleetlens_lag_seconds{SCOPE, stage!~"spool|sweep"} > 300'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.stage }} job in {{ $labels.pod }} is more than five minutes behind.'
      - alert: FleetlensSweepBehind
        expr: 'fleetlens_lag_seconds{SCOPE, stage="sweep"} > 3600'
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Old spans are not being removed from hot_spans, so ClickHouse's disk is filling.
      - alert: FleetlensSpansSetAside
        expr: 'fleetlens_spool_bytes{SCOPE, state="set_aside"} > 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pod }} has spans in spool/set-aside that could not be stored.'
      - alert: FleetlensCredentialsStale
        expr: 'fleetlens_credentials_reload_failed{SCOPE} > 0'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pod }} cannot use the new {{ $labels.file }}, and still uses the old token or certificate.'
