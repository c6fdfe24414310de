apiVersion: v1
kind: Service
metadata:
  name: tokenside-generation
spec:
  clusterIP: None # A cluster IP would pin each gRPC client's one connection to one pod.
  selector: {app.kubernetes.io/name: tokenside-generation}
  ports:
    - {name: grpc, port: 50052}
