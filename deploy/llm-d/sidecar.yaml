# Puts Tokenside in place of `vllm launch render` in the pod of llm-d's router.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router-epp # The target in kustomization.yaml decides what is patched.
spec:
  template:
    metadata:
      labels: {tokenside/metrics: "true"}
    spec:
      containers:
        - name: vllm-render
          $patch: delete
      initContainers:
        - name: render
          image: tokenside
          restartPolicy: Always # Ready before the router starts, and stopped after it ends.
          args:
            - serve
            # The model and vLLM's flags must be the engine's.
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            # The router passes on each client's model name, so the sidecar must know them all.
            - --served-model-name=Qwen/Qwen2.5-VL-7B-Instruct
            # - --lora-from=http://HEADLESS-SERVICE-OF-THE-ENGINES:8000 # If they have adapters.
            - --grpc=off
            - --http=127.0.0.1:8000 # Where the router looks by default.
            - --admin=0.0.0.0:9091 # The router's own metrics have 9090.
            - --default-mm-payload=none # Routing needs hashes and spans, not tensors.
            - --workers=2 # As many as the CPU request.
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: render-admin, containerPort: 9091}
          startupProbe:
            httpGet: {path: /health, port: 9091}
            periodSeconds: 2
            failureThreshold: 150 # Five minutes, which includes a download.
          readinessProbe:
            httpGet: {path: /health, port: 9091}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: 9091}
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
            - {name: render-tmp, mountPath: /tmp}
      volumes:
        - {name: model-cache, emptyDir: {}}
        - {name: render-tmp, emptyDir: {}}
