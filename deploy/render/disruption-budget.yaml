apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenside-render
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-render}
