apiVersion: v1
kind: Service
metadata:
  name: tokenside-gateway
spec:
  selector: {app.kubernetes.io/name: tokenside-gateway}
  ports:
    - {name: http, port: 8080}
