# The image that rayjob.yaml names. It has never been built.
# devel, since DeepSpeed and vLLM compile kernels at run time.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# KubeRay's health probes call wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        g++ libseccomp2 make python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypipe
COPY . .
RUN PIP_NO_CACHE_DIR=1 make setup-gpu PYTHON=python3
ENV PATH=/opt/raypipe/.venv/bin:$PATH
