# A gateway with its own renderer, over a Unix socket. Needs Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenside-gateway, tokenside/metrics: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      securityContext: {fsGroup: 10001} # Lets a gateway of any UID open the socket.
      initContainers:
        - name: render
          image: tokenside
          restartPolicy: Always # Ready before the gateway starts, and stopped after it ends.
          args:
            - serve
            # The model and vLLM's flags must be the engine's.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --grpc=unix:/run/tokenside/render.sock
            - --http=off
            - --admin=0.0.0.0:9090 # The kubelet dials the pod's IP, and cannot probe a socket.
            - --workers=2 # As many as the CPU request.
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: render-admin, containerPort: 9090}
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
            - {name: socket, mountPath: /run/tokenside}
      containers:
        # Your own gateway can stand here: it needs only the socket's mount.
        - name: gateway
          image: tokenside
          args:
            - gateway
            - --render=unix:/run/tokenside/render.sock
            - --generate=dns:///tokenside-generation:50052
            - --http=0.0.0.0:8080
            - --admin=0.0.0.0:9091
            - --drain-delay=5
            - --drain-timeout=120 # As long as the generation service gives an answer.
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9091}
          readinessProbe:
            httpGet: {path: /health, port: 9091}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: 9091}
            initialDelaySeconds: 5
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/tokenside}
      volumes:
        - {name: model-cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: socket, emptyDir: {}}
