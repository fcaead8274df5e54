# Three pods with one GPU each, whose InfiniBand or RoCE comes from Multus as a second interface.
# Use your cluster's names for the network attachment and the RDMA resource, and first:
#   kubectl create secret generic train-token --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 12
  podFailurePolicy:
    rules:
      # An eviction, its peers' stop (143), and a stop for --time-limit (124).
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [124, 143]}}
      # A lost node counts against the limit. The script's own error ends the job.
      - {action: FailJob, onExitCodes: {operator: NotIn, values: [75, 137]}}
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: rdma-network
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 45
      containers:
        - name: train
          image: example.com/your-image  # built from ../Dockerfile
          args: [--nodes, "3", --require-rdma, train.py]
          env:
            - name: GPULAUNCH_TOKEN
              valueFrom:
                secretKeyRef: {name: train-token, key: token}
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 1
              rdma/rdma_shared_device_a: 1
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
