apiVersion: v1
kind: Namespace
metadata:
  name: triptych
  labels:
    pod-security.kubernetes.io/enforce: restricted
