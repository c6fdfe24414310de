apiVersion: v1
kind: Service
metadata:
  name: tokenside-processor
spec:
  selector: {app.kubernetes.io/name: tokenside-processor}
  ports:
    - {name: ext-proc, port: 50053, appProtocol: kubernetes.io/h2c}
