apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenside
spec:
  selector:
    matchLabels: {tokenside/metrics: "true"}
  podMetricsEndpoints:
    - port: admin
      relabelings:
        - {targetLabel: job, replacement: tokenside}
    - port: render-admin # A renderer in another server's pod.
      relabelings:
        - {targetLabel: job, replacement: tokenside}
