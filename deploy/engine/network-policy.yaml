# The servers have no key by default, so only these may call them. Probes and metrics stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenside-engine
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenside-engine}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {} # The pods of this namespace.
        - namespaceSelector:
            matchLabels: {tokenside/may-call: "true"}
      ports: [{port: 8080}]
    # The engine's own port has its metrics. It also takes any caller's IDs on trust.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8000}]
    - ports: [{port: 9090}]
