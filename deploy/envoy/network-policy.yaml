# The servers have no key by default, so only these may call them. Probes and metrics stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenside-processor
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenside-processor}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {} # The pods of this namespace.
        - namespaceSelector:
            matchLabels: {tokenside/may-call: "true"}
    - ports: [{port: 9090}]
