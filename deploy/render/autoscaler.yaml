apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenside-render
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenside-render}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Leaves room for the load to grow while a new pod starts.
        target: {type: Utilization, averageUtilization: 60}
