# Targets: `sidecar` (the default) renders on a CPU; `gpu` adds all that `tokenside generate` needs.
# BASE is any Debian or Ubuntu image with Python 3.11, its venv module and CA certificates.
ARG BASE=python:3.11-slim-bookworm
# A folder of requirements/.
ARG VLLM=0.35.0

FROM ${BASE} AS tools
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --quiet --no-cache-dir uv==0.13.15 \
    && python3 -m venv --without-pip /opt/tokenside
# A read-only root cannot cache bytecode, so every start would compile torch and vLLM again.
ENV PATH=/opt/uv/bin:$PATH \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    UV_PYTHON=/opt/tokenside/bin/python
WORKDIR /src

# Tokenside is installed apart from its dependencies, so a change to it ships as a small layer.
FROM tools AS package
COPY . .
RUN uv pip install --no-deps --prefix /package .

FROM tools AS sidecar-dependencies
ARG VLLM
COPY requirements/${VLLM}/sidecar.txt .
RUN uv pip install --no-deps --requirements sidecar.txt

FROM tools AS gpu-dependencies
ARG VLLM
COPY pyproject.toml requirements/${VLLM}/dev.txt ./
RUN uv pip install --requirements pyproject.toml --constraints dev.txt

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home tokenside \
    && install --directory --owner 10001 --group 0 --mode 770 /cache
# Only /cache and /tmp are written. torch reads USER when the UID is not in /etc/passwd.
ENV PATH=/opt/tokenside/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    USER=tokenside
ENTRYPOINT ["tokenside"]
CMD ["--help"]

FROM runtime AS gpu
# Triton and FlashInfer compile kernels when the engine starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY --from=gpu-dependencies /opt/tokenside /opt/tokenside
COPY --from=package /package /opt/tokenside
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 9090 50052

FROM runtime AS sidecar
COPY --from=sidecar-dependencies /opt/tokenside /opt/tokenside
COPY --from=package /package /opt/tokenside
USER 10001:10001
EXPOSE 8000 9090 50051
