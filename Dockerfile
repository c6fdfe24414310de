# Targets: `sidecar` (the default) renders on a CPU; `gpu` is vLLM's own image with Tokenside added.
# A folder of requirements/.
ARG VLLM=0.36.0
# Any image with a shell and glibc 2.28 or later. Python comes with torch.
ARG BASE=debian:bookworm-slim
# Any such image with micromamba. None of it is kept.
ARG BUILD_BASE=mambaorg/micromamba:2
ARG GPU_BASE=vllm/vllm-openai:v${VLLM}

FROM ${GPU_BASE} AS gpu
COPY . /tmp/source
# With vLLM excluded, uv leaves it and torch as they are, and adds only what Tokenside lacks.
RUN echo vllm | uv pip install --system --no-cache --compile-bytecode --excludes - /tmp/source \
    && rm -r /tmp/source \
    && install --directory --owner 10001 --group 0 --mode 770 /cache
ENV HOME=/cache \
    XDG_CACHE_HOME=/cache \
    USER=tokenside \
    TOKENSIDE_REQUIRE_GPU=1
USER 10001:10001
EXPOSE 9090 50052
ENTRYPOINT ["tokenside"]
CMD ["--help"]

# PyPI's torch needs 4 GB of CUDA libraries to import, so torch and Python come from conda-forge.
FROM ${BUILD_BASE} AS python
USER root
WORKDIR /src
COPY requirements/cpu-torch.txt .
RUN micromamba create --quiet --yes --always-copy --prefix /opt/tokenside --channel conda-forge \
        --file cpu-torch.txt \
    && micromamba create --quiet --yes --prefix /opt/binutils --channel conda-forge binutils \
    && /opt/tokenside/bin/pip install --quiet --root-user-action ignore --target /opt/uv uv==0.13.15
ENV PATH=/opt/uv/bin:$PATH \
    UV_NO_CACHE=1 \
    UV_PYTHON=/opt/tokenside/bin/python

FROM python AS dependencies
ARG VLLM
COPY requirements/${VLLM}/sidecar.txt .
# What goes: headers, debugging symbols, the packages' tests, translations and sample vocabularies,
# and vLLM's binaries, which are GPU kernels and its Rust server. numpy.testing imports from _core.
# torchaudio's binaries need CUDA, and it resamples without them.
# A read-only root cannot cache bytecode, so every start would compile torch and vLLM again.
RUN uv pip install --no-deps --reinstall --requirements sidecar.txt \
    && uv pip uninstall pip \
    && cd /opt/tokenside \
    && packages=lib/python3.11/site-packages \
    && rm -r include share/doc share/man share/terminfo lib/python3.11/idlelib \
    && rm -r "$packages/torch/include" "$packages/vllm/vllm-rs" \
    && find "$packages/vllm" \( -name '*.so' -o -name include -type d \) -prune -exec rm -r {} + \
    && rm "$packages"/torchaudio/lib/*.so \
    && rm -r "$packages/pycountry/locales" "$packages"/mistral_common/data/tekken_*.json \
    && find "$packages" -name tests -type d -not -path '*/numpy/_core/*' -prune -exec rm -r {} + \
    && find . -name '*.a' -delete \
    && find bin/python3.11 lib -maxdepth 1 -type f -size +2M -exec /opt/binutils/bin/strip {} + \
    && { bin/python -W ignore -m compileall -qq -j 0 lib/python3.11 || true; }

# Tokenside is installed apart from its dependencies, so a change to it ships as a small layer.
FROM python AS package
COPY . .
# `vllm launch render` runs Tokenside, so that a chart can keep its command.
RUN uv pip install --no-deps --compile-bytecode --prefix /package . \
    && install --mode 755 cli/vllm.sh /package/bin/vllm

FROM ${BASE} AS sidecar
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home tokenside \
    && install --directory --owner 10001 --group 0 --mode 770 /cache
COPY --from=dependencies /opt/tokenside /opt/tokenside
COPY --from=package /package /opt/tokenside
# Only /cache and /tmp are written. torch reads USER when the UID is not in /etc/passwd.
ENV PATH=/opt/tokenside/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    USER=tokenside
USER 10001:10001
EXPOSE 8000 9090 50051
ENTRYPOINT ["tokenside"]
CMD ["--help"]
