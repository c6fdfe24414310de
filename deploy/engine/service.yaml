apiVersion: v1
kind: Service
metadata:
  name: tokenside-engine
spec:
  selector: {app.kubernetes.io/name: tokenside-engine}
  ports:
    - {name: http, port: 8080}
