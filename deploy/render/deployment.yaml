# A pool of renderers that many gateways share. The autoscaler owns the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-render
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-render}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenside-render, tokenside/metrics: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {fsGroup: 10001} # Makes a persistent cache volume writable.
      containers:
        - name: render
          image: tokenside
          args:
            - serve
            # The model and vLLM's flags must be the engine's.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --grpc=0.0.0.0:50051
            - --http=0.0.0.0:8000
            - --admin=0.0.0.0:9090
            - --workers=2 # As many as the CPU request.
            - --max-connection-age=60 # A client looks for new replicas only when it reconnects.
            - --drain-delay=5
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: 9090}
            periodSeconds: 2
            failureThreshold: 150 # Five minutes, which includes a download.
          readinessProbe:
            httpGet: {path: /health, port: 9090}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: 9090}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: model-cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: model-cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
