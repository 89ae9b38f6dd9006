# What the three Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # An old pod stays until callers have found the new one: 30 s in the cluster's DNS cache, and 5 s to their next look.
  minReadySeconds: 40
  progressDeadlineSeconds: 1900
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      terminationGracePeriodSeconds: 60 # Longer than the drain and the flush of the logs.
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named triptych would set TRIPTYCH_PORT.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triptych
          image: triptych
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets, optional: true} # TRIPTYCH_API_KEY, TRIPTYCH_TRUSTED_PEER_KEY, HF_TOKEN
          ports:
            - {name: metrics, containerPort: 9090}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: tenants, mountPath: /tenants, readOnly: true} # With a subPath it would never be updated.
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: tenants, secret: {secretName: tenants, optional: true}} # For TRIPTYCH_API_KEY_FILE.
