# An SGLang image with every JIT's cache baked in. The build needs no GPU. From the project's folder:
#   docker build -f scripts/Dockerfile --build-arg MODEL=deepseek-ai/DeepSeek-V3 --build-arg FLAGS="--tp 8" .
ARG IMAGE=lmsysorg/sglang:v0.5.23

# Both later stages start here, so the caches are baked by the very packages and nvcc that will read them.
# nvcc must stay in the image: DeepGEMM asks for its version even when every kernel is cached.
FROM ${IMAGE} AS base
COPY . /opt/dgprecompile
RUN python3 -m pip install --no-cache-dir /opt/dgprecompile
# Many images lack Python's bytecode, and each new container's imports then take twice as long. Some packages ship
# files that do not compile, such as templates.
RUN python3 -m compileall -qq -j0 $(python3 -c 'import site; print(*site.getsitepackages())') || true
# The plugin leads every JIT to that folder, even for a user who cannot write there, and replaces SGLang's warm-up.
ENV DGPRECOMPILE_CACHE_ROOT=/opt/kernels DGPRECOMPILE=1

FROM base AS bake
ARG MODEL=deepseek-ai/DeepSeek-V3
ARG GPU=h200
ARG FLAGS="--tp 8"
# FLAGS is split at spaces, except inside {JSON} and 'single quotes'. No shell expands it.
# The build fails if the server would still compile. To accept that, add --allow-partial to FLAGS.
RUN printf %s "$FLAGS" | grep -oP "('[^']*'|(\{([^{}]|(?2))*\})|\S)+" | tr -d "'" \
    | xargs -d '\n' python3 -m dgprecompile bake --all-jits --engine sglang --model "$MODEL" --gpu "$GPU"

FROM base
ARG MODEL=deepseek-ai/DeepSeek-V3
ARG GPU=h200
ARG FLAGS="--tp 8"
COPY --from=bake /opt/kernels /opt/kernels
RUN printf %s "$FLAGS" | grep -oP "('[^']*'|(\{([^{}]|(?2))*\})|\S)+" | tr -d "'" \
    | xargs -d '\n' python3 -m dgprecompile verify --all-jits --engine sglang --model "$MODEL" --gpu "$GPU"
