# The shared pool of ../render, for several models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../render
patches:
  - path: models.yaml
configMapGenerator:
  - name: models # The engines can mount it too, for their --config.
    files:
      - models/mistral.yaml
      - models/qwen-vl.yaml
      - models/qwen.yaml
    options:
      disableNameSuffixHash: true # A change then reaches the running pods.
