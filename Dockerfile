# One image for all three services. The command chooses which.
FROM python:3.12-slim

# numba's threads need the system's OpenMP, and Triton builds its launchers with a C compiler.
# The font is for PDFs that do not embed their Chinese, Japanese or Korean one.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 gcc libc6-dev fonts-wqy-zenhei \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, because it is most of the image and seldom changes.
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt /src

# Models and compiled kernels go to /cache. A new volume mounted there takes this owner.
RUN useradd --uid 1000 --create-home triptych && install -d -o triptych /cache
USER 1000
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton TRIPTYCH_HOST=0.0.0.0

EXPOSE 8000 50051 50052
ENTRYPOINT ["triptych"]
CMD ["serve"]
