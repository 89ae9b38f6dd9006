apiVersion: apps/v1
kind: Deployment
metadata:
  name: encoder
spec:
  selector:
    matchLabels: {app: encoder}
  template:
    metadata:
      labels: {app: encoder}
    spec:
      containers:
        - name: triptych
          args: [encoder, --health-port, "50050"]
          ports:
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: "2", memory: 3Gi}
          # The kubelet speaks no TLS, so the probes have a port of their own.
          startupProbe: {grpc: {port: 50050}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50050}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50050}, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 4}
---
apiVersion: v1
kind: Service
metadata:
  name: encoder
spec:
  clusterIP: None # The name gives each ready pod's address, and the caller chooses.
  selector: {app: encoder}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: encoder
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: encoder}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: encoder
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: encoder}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: triptych_encoder_queue_tiles}
        target: {type: AverageValue, averageValue: "8"}
  behavior: # A new pod takes minutes to load, and an old one has a warm cache.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown: {stabilizationWindowSeconds: 600}
