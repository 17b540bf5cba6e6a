apiVersion: v2
name: fleetlens
description: Tail sampling and regression detection for fleets of AI agents, on OpenTelemetry and ClickHouse
type: application
version: 0.1.0
appVersion: 0.1.0
# The chart needs the preStop sleep action, and the pod-index label that numbers the analytics replicas.
kubeVersion: ">=1.30.0-0"
