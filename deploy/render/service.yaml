apiVersion: v1
kind: Service
metadata:
  name: tokenside-render
spec:
  clusterIP: None # A cluster IP would pin each gRPC client's one connection to one pod.
  selector: {app.kubernetes.io/name: tokenside-render}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
