# A stock vLLM engine, with Tokenside in front of it in the same pod. Needs Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-engine
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-engine}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenside-engine, tokenside/metrics: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: vllm
          image: vllm/vllm-openai
          restartPolicy: Always # Stopped only after Tokenside has let its streams finish.
          args:
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --enable-prompt-token-ids # Leave this out on vLLM 0.35, which always takes them.
            - --enable-scale-out # Lets Tokenside compare the render fingerprint.
            - --port=8000
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: vllm, containerPort: 8000}
          startupProbe: # Tokenside's container starts once this has passed.
            httpGet: {path: /health, port: 8000}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: tokenside
          image: tokenside
          args:
            - up
            # The model and vLLM's flags must be the engine's.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --engine=http://127.0.0.1:8000
            - --http=0.0.0.0:8080
            - --admin=0.0.0.0:9090
            - --drain-delay=5
            - --drain-timeout=120 # Lets long answers finish.
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: 9090}
            periodSeconds: 2
            failureThreshold: 300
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
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
