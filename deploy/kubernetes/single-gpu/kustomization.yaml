# One pod with one card. Kubernetes gives a card to one container, so that container runs all three services.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

patches:
  - path: serve.yaml
  - target: {name: encoder|llm} # Their Deployments, and all that belongs to them.
    patch: &delete |
      $patch: delete
      apiVersion: any
      kind: any
      metadata:
        name: any
  - target: {kind: HorizontalPodAutoscaler|PodDisruptionBudget}
    patch: *delete
