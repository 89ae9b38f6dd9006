# The gateway's pod, which the Service `api` leads to, runs `triptych serve`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  namespace: triptych
spec:
  replicas: 1
  minReadySeconds: 0
  strategy: # A new pod could not start while the old one holds the card.
    type: Recreate
    rollingUpdate: null
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triptych
          args: [serve, --device, cuda]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe: {periodSeconds: 5, failureThreshold: 360} # The port opens once the model has loaded.
