# Envoy's external processor. It only counts: each pod of deploy/engine adds its own IDs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-processor
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-processor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenside-processor, tokenside/metrics: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: processor
          image: tokenside
          args:
            - up
            # The model and vLLM's flags must be the engines'.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --ext-proc=0.0.0.0:50053
            - --http=off
            - --admin=0.0.0.0:9090
            - --drain-delay=5
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: ext-proc, containerPort: 50053}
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
