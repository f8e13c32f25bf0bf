# A server whose init container fills every JIT's cache from the store, and compiles whatever the store lacks.
# Both containers have the same image, with dgprecompile[s3] installed, and the same model and flags.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      serviceAccountName: kernel-store-reader
      initContainers:
        - name: bake
          image: your-server-image
          command: [sh, -c]
          # A failed bake must not keep the server from starting.
          args:
            - python3 -m dgprecompile bake --all-jits --engine sglang --gpu h200 --model "$MODEL" --tp 2 || true
          env: &variables
            - {name: MODEL, value: Qwen/Qwen3-32B-FP8}
            - {name: DGPRECOMPILE_CACHE_ROOT, value: /kernels}
            - {name: DGPRECOMPILE, value: "1"}
            - {name: DGPRECOMPILE_REMOTE, value: "s3://your-bucket/kernels"}
            - {name: DGPRECOMPILE_REMOTE_READ_ONLY, value: "1"}
          volumeMounts: &mounts
            - {name: kernels, mountPath: /kernels}
      containers:
        - name: server
          image: your-server-image
          command: [python3, -m, sglang.launch_server, --model-path, $(MODEL), --tp, "2", --host, 0.0.0.0]
          env: *variables
          volumeMounts: *mounts
          resources:
            limits: {nvidia.com/gpu: 2}
      volumes:
        - name: kernels
          emptyDir: {}
