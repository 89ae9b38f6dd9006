apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych

resources:
  - namespace.yaml
  - encoder.yaml
  - llm.yaml
  - gateway.yaml
  - network-policy.yaml

# Build the Dockerfile, push it, and name it here: its target `cpu` for this variant, and `cuda` for the others.
images:
  - {name: triptych, newName: triptych, newTag: "0.1.0"}

# Any TRIPTYCH_* variable may go here. A change rolls the pods.
configMapGenerator:
  - name: settings
    literals:
      - TRIPTYCH_MODEL=HuggingFaceTB/SmolVLM-256M-Instruct
      - TRIPTYCH_METRICS_PORT=9090
      - OMP_NUM_THREADS=2 # As many as the cores that a pod requests.

patches:
  - path: pod.yaml
    target: {kind: Deployment}
