# Each role takes calls only from the one before it, and from namespaces labelled as gRPC callers.
# Egress stays open, for the model hub and media URLs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9090}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {app: gateway}
  ingress:
    - ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm
spec:
  podSelector:
    matchLabels: {app: llm}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gateway}
        - namespaceSelector:
            matchLabels: {triptych/grpc-caller: "true"}
      ports: [{port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: encoder
spec:
  podSelector:
    matchLabels: {app: encoder}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: llm}
        - namespaceSelector:
            matchLabels: {triptych/grpc-caller: "true"}
      ports: [{port: 50051}]
