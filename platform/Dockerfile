# One image for every Ray node. From the repository's root:
#   docker build -f platform/Dockerfile -t embodia .
# PyTorch's wheels bring CUDA, and the container runtime brings the driver. For nodes whose driver is older
# than 580, add --build-arg TORCH=2.14+cu126. docs/guides/install.md lists the builds.
FROM python:3.12-slim-trixie

# Compilers for torch.compile, RDMA for NCCL, Vulkan for the simulator, and wget for KubeRay's probes.
# Triton also needs Python's headers. This base has them, and the last line stops a build on one that does not.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
    g++ gcc ibverbs-providers libegl1 libibverbs1 librdmacm1 libvulkan1 libxext6 mesa-vulkan-drivers wget \
 && rm -rf /var/lib/apt/lists/* \
 && test -f "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
ENV NVIDIA_DRIVER_CAPABILITIES=all RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

COPY . /opt/embodia
WORKDIR /opt/embodia
ARG TORCH=auto
# KubeRay submits jobs through Ray's dashboard, which is the extra `default`.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
 && UV_NO_CACHE=1 python scripts/bootstrap.py ".[sim]" "ray[default]"

# Kubernetes can tell that a user is not root only from a number.
RUN useradd --create-home --uid 1000 embodia
USER 1000
WORKDIR /home/embodia
CMD ["embodia", "--help"]
