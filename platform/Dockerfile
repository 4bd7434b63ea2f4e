# One image for every Ray node. From the repository's root:
#   docker build -f platform/Dockerfile -t embodia .
# PyTorch's wheels bring CUDA, and the container runtime brings the driver.
FROM python:3.12-slim-trixie

# Compilers for torch.compile, RDMA for NCCL, Vulkan for the simulator, and wget for KubeRay's probes.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
    g++ ibverbs-providers libegl1 libibverbs1 librdmacm1 libvulkan1 libxext6 mesa-vulkan-drivers wget \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=all RAY_USAGE_STATS_ENABLED=0

COPY . /opt/embodia
WORKDIR /opt/embodia
# KubeRay submits jobs through Ray's dashboard, which is the extra `default`.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
 && uv pip install --system --no-cache --compile-bytecode --constraint constraints.txt ".[sim]" "ray[default]"

RUN useradd --create-home embodia
USER embodia
WORKDIR /home/embodia
CMD ["embodia", "--help"]
