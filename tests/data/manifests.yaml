apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: chat
spec:
  leaderWorkerTemplate:
    workerTemplate:
      spec:
        nodeSelector:
          nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
        initContainers:
          - name: fetch
            command: [sh, -c, "sleep 1"]
        containers:
          - name: server
            command: [bash, -c]
            args:
              - |
                set -e
                exec python3 -m sglang.launch_server \
                  --model-path "$MODEL" \
                  --node-rank ${LWS_WORKER_INDEX} \
                  --tp $(TP)
            env:
              - {name: MODEL, value: deepseek-ai/DeepSeek-V3}
              - {name: TP, value: "8"}
              - name: SGLANG_USE_DEEPGEMM_BMM
                valueFrom: {configMapKeyRef: {name: tuning, key: bmm}}
          - name: proxy
            image: proxy:1
---
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tuning
data:
  bmm: "1"
---
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  containers:
    - name: server
      image: vllm/vllm-openai:latest
      args: [--trust-remote-code, Qwen/Qwen3-32B-FP8, --tensor-parallel-size 2]
---
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata:
  name: graph
spec:
  envs:
    - {name: SIZE, value: "4"}
  services:
    Worker:
      extraPodSpec:
        mainContainer:
          command: [python3, -m, dynamo.vllm]
          args: [--model, Qwen/Qwen3-32B-FP8, -tp, $(SIZE), --is-prefill-worker]
