# Two replicas of two pods as one job of four nodes. The JobSet controller makes the headless service.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: nodes
      replicas: 2
      template:
        spec:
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
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: example.com/your-image  # built from ../Dockerfile
                  args: [--nodes, "4", train.py]
                  env:
                    # Needed with more than one replica.
                    - name: JOB_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/job-index']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - name: shm
                  emptyDir: {medium: Memory}
