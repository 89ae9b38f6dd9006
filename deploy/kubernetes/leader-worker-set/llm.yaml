apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llm-ranks # The controller makes a Service of this name, by which workers find their leader.
spec:
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 1}
  startupPolicy: LeaderCreated # A leader is not ready until its workers have come.
  leaderWorkerTemplate:
    size: 2 # Pods in a group. Times the cards of a pod, it must give --tensor-parallel-size.
    restartPolicy: None # All ranks exit together and meet again. New pods would download the model again.
    leaderTemplate:
      metadata:
        labels: {app: llm}
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "9090"
      spec: &pod
        terminationGracePeriodSeconds: 60 # Longer than the drain and the flush of the logs.
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: triptych
            image: triptych
            args:
              - llm
              - --encoder=encoder:50051
              - --health-port=50050
              - --device=cuda
              - --tensor-parallel-size=8
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --distributed-timeout-seconds=3600
            env:
              - {name: OMP_NUM_THREADS, value: "8"} # As many as the cores that a pod requests.
            envFrom:
              - configMapRef: {name: settings}
              - secretRef: {name: secrets, optional: true}
            ports:
              - {name: grpc, containerPort: 50052}
              - {name: metrics, containerPort: 9090}
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {nvidia.com/gpu: 4}
            startupProbe: {grpc: {port: 50050}, periodSeconds: 5, failureThreshold: 1440}
            readinessProbe: {grpc: {port: 50050}, periodSeconds: 5, timeoutSeconds: 5}
            livenessProbe: {grpc: {port: 50050}, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 4}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: cache, mountPath: /cache}
              - {name: tmp, mountPath: /tmp}
              - {name: tenants, mountPath: /tenants, readOnly: true}
              - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than a container's 64 MiB.
        volumes:
          - {name: cache, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: tenants, secret: {secretName: tenants, optional: true}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
    workerTemplate:
      metadata:
        labels: {app: llm}
      spec: *pod
---
# Ranks call each other on ports that they choose, with no key and no TLS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-ranks
spec:
  podSelector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: llm-ranks}
  ingress:
    - from:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: llm-ranks}
