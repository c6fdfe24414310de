apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
images:
  - name: tokenside
    newName: example.com/tokenside # Where you pushed the image.
    newTag: 0.1.0
  - name: vllm/vllm-openai
    newTag: v0.36.0 # The version that Tokenside's image was built for.
