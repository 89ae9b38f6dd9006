# One image for all three services. The command chooses which. docs/containers.md has the rest.
#
#   docker build .                 for NVIDIA cards
#   docker build --target cpu .    with no CUDA libraries and no compiler
#
# It keeps to what Docker's classic builder knows.

FROM python:3.12-slim AS base

# numba's threads need the system's OpenMP.
# The font is for PDFs that do not embed their Chinese, Japanese or Korean one.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 fonts-wqy-zenhei \
    && rm -rf /var/lib/apt/lists/*

# The base has no bytecode and the services cannot write any, so each health check would compile what it imports.
RUN python -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python -c 'import os; print(os.path.dirname(os.__file__))')"

# Models and compiled kernels go to /cache. A new volume mounted there takes this owner.
RUN useradd --uid 1000 --home-dir /cache --no-create-home triptych && install -d -o triptych /cache
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton TRIPTYCH_HOST=0.0.0.0

# pip also looks in the folder `wheels`. The pattern lets that folder be missing.
COPY constraints.txt wheels* /wheels/
ENV PIP_NO_CACHE_DIR=1

EXPOSE 8000 50051 50052
ENTRYPOINT ["triptych"]
CMD ["serve"]


FROM base AS package
ARG PIP_NO_INDEX
COPY . /src
RUN pip wheel -f /wheels --no-deps -w /dist /src


# Each target installs torch in a layer of its own, and pins that very build, so that the next step cannot replace it.
FROM base AS cpu
ARG PIP_NO_INDEX
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install -f /wheels -c /wheels/constraints.txt --no-deps torch \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
    && pip list --format freeze | grep ^torch== >> /wheels/constraints.txt
COPY --from=package /dist /dist
RUN pip install -f /wheels -c /wheels/constraints.txt /dist/*.whl
USER 1000


FROM base AS cuda

# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# With no index given, torch is the build on pip's own.
ARG PIP_NO_INDEX
ARG TORCH_INDEX_URL
RUN pip install -f /wheels -c /wheels/constraints.txt torch \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
    && pip list --format freeze | grep ^torch== >> /wheels/constraints.txt
COPY --from=package /dist /dist
RUN pip install -f /wheels -c /wheels/constraints.txt /dist/*.whl

# GKE mounts the driver under /usr/local/nvidia, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
