apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
images:
  - name: tokenside-gpu
    newName: example.com/tokenside-gpu # Where you pushed the image.
    newTag: 0.1.0
