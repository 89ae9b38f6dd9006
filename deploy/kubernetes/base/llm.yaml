apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      containers:
        - name: triptych
          args: [llm, --encoder, "encoder:50051", --health-port, "50050"]
          ports:
            - {name: grpc, containerPort: 50052}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          # The kubelet speaks no TLS, so the probes have a port of their own.
          startupProbe: {grpc: {port: 50050}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50050}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50050}, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 4}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  clusterIP: None # The name gives each ready pod's address, and the caller chooses.
  selector: {app: llm}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: llm}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: llm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: llm}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: triptych_num_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
  behavior: # A new pod takes minutes to load, and an old one has a warm cache.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown: {stabilizationWindowSeconds: 600}
