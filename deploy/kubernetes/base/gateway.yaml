apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      containers:
        - name: triptych
          args: [gateway, --llm, "llm:50052", --drain-delay, "10"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          startupProbe: {httpGet: {path: /ping, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 8}
          livenessProbe: {httpGet: {path: /ping, port: http}, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 4}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  clusterIP: None # The name gives each ready pod's address, and the caller chooses.
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000}
---
# The one address for REST clients and an Ingress.
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: gateway}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gateway}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: triptych_http_requests_open}
        target: {type: AverageValue, averageValue: "100"}
