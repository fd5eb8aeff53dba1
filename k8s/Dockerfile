# From the repository's root: docker build -f k8s/Dockerfile -t bronx-gnn .
# The base needs apt, and python3, 3.11 or later, with venv and its headers.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# PyPI's torch for Linux brings its own CUDA. For a small image without it, name a CPU wheel or index here.
ARG PIP_OPTIONS=""
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/bronx/bin:${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1

# Triton compiles its launcher when it first runs, and LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -r /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY bronx_gnn /src/bronx_gnn
RUN python3 -m venv /opt/bronx \
    && pip install --no-cache-dir ${PIP_OPTIONS} --constraint /src/constraints.txt /src \
    && rm -r /src \
    && useradd --uid 10001 --user-group --create-home bronx

USER 10001:10001
WORKDIR /home/bronx
ENTRYPOINT ["bronx"]
CMD ["--help"]
