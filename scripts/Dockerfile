# An SGLang image with DeepGEMM's cache baked in. The build needs no GPU. From the project's folder:
#   docker build -f scripts/Dockerfile --build-arg MODEL=deepseek-ai/DeepSeek-V3 --build-arg FLAGS="--tp 8" .
ARG IMAGE=lmsysorg/sglang:v0.5.23

# Both later stages start here, so the cache is baked by the very DeepGEMM and nvcc that will read it.
# nvcc must stay in the image: DeepGEMM asks for its version even when every kernel is cached.
FROM ${IMAGE} AS base
COPY . /opt/dgprecompile
RUN python3 -m pip install --no-cache-dir /opt/dgprecompile
ENV SGLANG_DG_CACHE_DIR=/opt/deep_gemm

FROM base AS bake
ARG MODEL=deepseek-ai/DeepSeek-V3
ARG GPU=h200
ARG FLAGS="--tp 8"
# FLAGS is split at spaces, except inside {JSON} and 'single quotes'. No shell expands it.
RUN printf %s "$FLAGS" | grep -oP "('[^']*'|(\{([^{}]|(?2))*\})|\S)+" | tr -d "'" \
    | xargs -d '\n' python3 -m dgprecompile bake --engine sglang --model "$MODEL" --gpu "$GPU"

FROM base
ARG MODEL=deepseek-ai/DeepSeek-V3
ARG GPU=h200
ARG FLAGS="--tp 8"
COPY --from=bake /opt/deep_gemm /opt/deep_gemm
RUN printf %s "$FLAGS" | grep -oP "('[^']*'|(\{([^{}]|(?2))*\})|\S)+" | tr -d "'" \
    | xargs -d '\n' python3 -m dgprecompile verify --engine sglang --model "$MODEL" --gpu "$GPU"
# The plugin loads the kernels at launch, in place of SGLang's sweep, which would write to the cache.
ENV DGPRECOMPILE=1
