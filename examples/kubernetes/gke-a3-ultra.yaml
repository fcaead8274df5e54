# Two A3 Ultra nodes on GKE, with the cluster's eight RDMA networks and Google's gIB plugin installed on the nodes.
# No NCCL variable is needed: gpulaunch reads Google's own script.
apiVersion: v1
kind: Service
metadata:
  name: train-ultra
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train-ultra
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-ultra
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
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
        networking.gke.io/default-interface: eth0
        networking.gke.io/interfaces: |
          [{"interfaceName": "eth0", "network": "default"},
           {"interfaceName": "eth2", "network": "rdma-0"},
           {"interfaceName": "eth3", "network": "rdma-1"},
           {"interfaceName": "eth4", "network": "rdma-2"},
           {"interfaceName": "eth5", "network": "rdma-3"},
           {"interfaceName": "eth6", "network": "rdma-4"},
           {"interfaceName": "eth7", "network": "rdma-5"},
           {"interfaceName": "eth8", "network": "rdma-6"},
           {"interfaceName": "eth9", "network": "rdma-7"}]
    spec:
      subdomain: train-ultra
      restartPolicy: Never
      terminationGracePeriodSeconds: 45
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-h200-141gb
      containers:
        - name: train
          image: example.com/your-image  # built from ../Dockerfile
          args: [--nodes, "2", --require-rdma, train.py]
          env:
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: nvidia, mountPath: /usr/local/nvidia}
            - {name: gib, mountPath: /usr/local/gib}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: nvidia
          hostPath: {path: /home/kubernetes/bin/nvidia}
        - name: gib
          hostPath: {path: /home/kubernetes/bin/gib}
        - name: shm
          emptyDir: {medium: Memory}
