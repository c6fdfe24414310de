# Needs the Prometheus Operator. Apply it in the namespace of Tokenside's pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: tokenside-dashboard
    files: [tokenside.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"} # What Grafana's chart looks for.
labels:
  - pairs: {release: kube-prometheus-stack} # Whatever your Prometheus selects by.
