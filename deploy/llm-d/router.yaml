# Overwrite this file with the output of `helm template` for llm-d's router chart.
# It holds only the parts of that output which sidecar.yaml meets, so that the patch can be checked.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router-epp
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: router-epp}
  template:
    metadata:
      labels: {app.kubernetes.io/name: router-epp}
    spec:
      containers:
        - name: epp
          image: example.com/endpoint-picker
          ports:
            - {name: metrics, containerPort: 9090}
        - name: vllm-render
          image: example.com/vllm
          command: [vllm, launch, render]
      volumes:
        - {name: model-cache, emptyDir: {}}
---
# The chart's form with GKE's preferred backends.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: preferred-epp
spec:
  serviceName: preferred-epp
  selector:
    matchLabels: {app.kubernetes.io/name: preferred-epp}
  template:
    metadata:
      labels: {app.kubernetes.io/name: preferred-epp}
    spec:
      containers:
        - name: epp
          image: example.com/endpoint-picker
