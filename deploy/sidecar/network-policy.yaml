# The servers have no key by default, so only these may call them. Probes and metrics stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenside-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenside-gateway}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {} # The pods of this namespace.
        - namespaceSelector:
            matchLabels: {tokenside/may-call: "true"}
    - ports: [{port: 9090}, {port: 9091}]
