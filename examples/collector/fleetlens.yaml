# Fleetlens beside the Collector in collector.yaml, which keeps the usual OTLP ports.
otlp_grpc_port: 14317
otlp_http_port: 14318
forwarding:
  destinations:
    - name: collector
      endpoint: http://127.0.0.1:24317
