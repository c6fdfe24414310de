# The generation service, on one GPU a replica. A rolling update needs one spare GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenside-generation
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: tokenside-generation}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenside-generation, tokenside/metrics: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 130
      securityContext: {fsGroup: 10001} # Makes a persistent cache volume writable.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: generation
          image: tokenside-gpu
          args:
            - generate
            # The model and vLLM's flags must be the renderers'.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --require-gpu
            - --grpc=0.0.0.0:50052
            - --http=off
            - --admin=0.0.0.0:9090
            - --max-connection-age=60 # So that clients find new replicas. Open calls go on.
            - --drain-delay=5
            - --drain-timeout=120 # Lets long answers finish.
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: 9090}
            periodSeconds: 2
            failureThreshold: 900 # Half an hour, to download weights and compile kernels.
          readinessProbe:
            httpGet: {path: /health, port: 9090}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: 9090}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: model-cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: model-cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
