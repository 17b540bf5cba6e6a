# Critical means that spans are being lost, or that nobody would be told of an incident.
groups:
  - name: fleetlens
    rules:
      - alert: FleetlensRefusingSpans
        expr: 'sum(rate(fleetlens_otlp_requests_total{SCOPE, outcome="unavailable"}[2m])) > 0'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Collectors are turning senders away, and senders drop what they cannot retry.
      - alert: FleetlensAnalyticsMissing
        expr: '(count(fleetlens_job_failures_total{SCOPE, stage="tracker"}) or vector(0)) < REPLICAS'
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: An analytics replica is not running, so its share of the runs is not being watched.
      - alert: FleetlensSpoolNotLoading
        expr: 'fleetlens_lag_seconds{SCOPE, stage="spool"} > 300'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.pod }} holds spans that are not reaching ClickHouse.'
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
          summary: 'The {{ $labels.stage }} job in {{ $labels.pod }} has stopped doing its work.'
      - alert: FleetlensDataDamaged
        expr: 'max by (place) (fleetlens_damaged_files{SCOPE}) > 0'
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'Damaged data in {{ $labels.place }} was set aside. The front page says how much.'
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
          summary: Hot spans are not expiring, so ClickHouse's disk is filling.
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
          summary: '{{ $labels.pod }} cannot use the renewed {{ $labels.file }}, and keeps the earlier one.'
