apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-render
spec:
  template:
    spec:
      containers:
        - name: render
          args:
            - serve
            - --models=/etc/models
            # To follow adapters, for each model: --lora-from=http://HEADLESS-SERVICE:8000
            - --grpc=0.0.0.0:50051
            - --http=0.0.0.0:8000
            - --admin=0.0.0.0:9090
            - --workers=2
            - --max-connection-age=60
            - --drain-delay=5
          resources:
            requests: {memory: 6Gi}
            limits: {memory: 6Gi}
          volumeMounts:
            - {name: models, mountPath: /etc/models} # With a subPath it would never change.
      volumes:
        - name: models
          configMap: {name: models}
