# One card for each encoder and each LLM pod: four at the least, and a spare one to roll. ../single-gpu needs only one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

patches:
  - target: {kind: Deployment, name: encoder|llm}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: triptych
                env:
                  - {name: TRIPTYCH_DEVICE, value: cuda}
                resources:
                  limits: {nvidia.com/gpu: 1}
