# For Envoy Gateway. Label the namespace of its proxies `tokenside/may-call=true`.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: tokenside
spec:
  gatewayClassName: eg # Yours.
  infrastructure:
    parametersRef: {group: gateway.envoyproxy.io, kind: EnvoyProxy, name: tokenside}
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: tokenside
spec:
  provider:
    type: Kubernetes
    kubernetes:
      envoyService: {type: ClusterIP} # Nothing here checks a key, so it gets no public address.
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenside
spec:
  parentRefs: [name: tokenside]
  rules:
    # Prompts of 10,000 tokens or more. Name a pool of their own here.
    - matches:
        - path: {type: PathPrefix, value: /v1}
          headers:
            - {type: RegularExpression, name: x-tokenside-prompt-tokens, value: "[0-9]{5,}"}
      backendRefs: [{name: tokenside-engine, port: 8080}]
      timeouts: {request: 0s}
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs: [{name: tokenside-engine, port: 8080}]
      timeouts: {request: 0s}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: tokenside
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: tokenside}
  extProc:
    - backendRefs: [{name: tokenside-processor, port: 50053}]
      failOpen: false # With true, a client's own count would pass while Tokenside is down.
      messageTimeout: 10s # Above --sidecar-timeout. The default is 200 ms.
      processingMode:
        request: {body: Buffered}
      metadata:
        writableNamespaces: [tokenside]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: tokenside
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: tokenside}
  connection:
    bufferLimit: 127Mi # A larger body gets a 413. The default is 32 KiB.
