# Spreads a fleet's bake over eight pods with no GPU, which fill the store. The first has all of the other JITs.
# The image is the servers' own, with dgprecompile[s3] installed. The ConfigMap holds a deployments file:
#   kubectl create configmap deployments --from-file scripts/deployments.toml
apiVersion: batch/v1
kind: Job
metadata:
  name: bake-kernels
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: kernel-store-writer
      containers:
        - name: bake
          image: your-server-image
          command: [sh, -c]
          args:
            - python3 -m dgprecompile bake --all-jits --deployments "$DEPLOYMENTS"
              --shard "$((JOB_COMPLETION_INDEX + 1))/$SHARDS"
          env:
            - {name: SHARDS, value: "8"}  # the same as `completions`
            - {name: DEPLOYMENTS, value: /etc/fleet/deployments.toml}
            - {name: DGPRECOMPILE_REMOTE, value: "s3://your-bucket/kernels"}
          resources:
            requests: {cpu: "16", memory: 12Gi}
          volumeMounts:
            - {name: deployments, mountPath: /etc/fleet}
      volumes:
        - name: deployments
          configMap: {name: deployments}
