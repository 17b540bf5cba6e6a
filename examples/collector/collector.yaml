# A Collector that sends every span to Fleetlens and passes the kept traces on to your back end.
#
#   agents -> otlp -> Fleetlens -> otlp/kept -> back end
#
# The kept traces come back on a receiver of their own. If they came back on `otlp`, they would be sent
# to Fleetlens again. Keep any sampler out of the first pipeline: Fleetlens's statistics need every run.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:AGENTS_GRPC_ADDRESS:-127.0.0.1:4317}
        max_recv_msg_size_mib: 64 # 512 spans with prompts pass the default of 4
      http:
        endpoint: ${env:AGENTS_HTTP_ADDRESS:-127.0.0.1:4318}
        max_request_body_size: 67108864
  otlp/kept:
    protocols:
      grpc:
        endpoint: ${env:KEPT_ADDRESS:-127.0.0.1:24317}
        max_recv_msg_size_mib: 64

extensions:
  # Both queues are on disk, so that what the Collector has acknowledged survives its restart.
  file_storage:
    directory: ${env:QUEUE_DIRECTORY:-collector-queue}
    create_directory: true

exporters:
  otlp_grpc/fleetlens:
    endpoint: ${env:LENS_ADDRESS:-127.0.0.1:14317}
    tls:
      insecure: true
    timeout: 30s
    retry_on_failure:
      max_elapsed_time: 0s # never give up; the default is five minutes
    sending_queue:
      storage: file_storage
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_ADDRESS}
    tls:
      insecure: ${env:BACKEND_INSECURE:-false}
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage

service:
  extensions: [file_storage]
  pipelines:
    traces/all:
      receivers: [otlp]
      exporters: [otlp_grpc/fleetlens]
    logs: # scores and message content may be log events
      receivers: [otlp]
      exporters: [otlp_grpc/fleetlens]
    traces/kept:
      receivers: [otlp/kept]
      exporters: [otlp_grpc/backend]
