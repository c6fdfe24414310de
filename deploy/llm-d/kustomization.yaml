apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - router.yaml
patches:
  - path: sidecar.yaml
    target: {kind: Deployment|StatefulSet, name: .*-epp}
images:
  - name: tokenside
    newName: example.com/tokenside # Where you pushed the image.
    newTag: 0.1.0
