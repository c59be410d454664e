# One image for the API and the workers. Torch's wheel brings CUDA; the node brings the driver.
FROM python:3.12-slim-bookworm

# Triton and torch.compile build kernels at run time. The Python headers come with the base image.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# One of PyTorch's own builds, such as cu126. PyPI's is for CUDA 13 and needs driver 580.
ARG TORCH_BUILD=
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch \
    ${TORCH_BUILD:+--index-url https://download.pytorch.org/whl/$TORCH_BUILD}
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[s3]'

RUN useradd --uid 10001 --create-home worldengine \
    && install -d -o worldengine -g worldengine /weights /data /cache
USER 10001
VOLUME ["/weights", "/data", "/cache"]
ENV HF_HOME=/weights \
    XDG_CACHE_HOME=/cache \
    NUMBA_CACHE_DIR=/cache/numba \
    WORLDENGINE_DATA=/data \
    WORLDENGINE_HOST=0.0.0.0 \
    WORLDENGINE_PORT=8000 \
    WORLDENGINE_HEALTH_PORT=8000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000

# A first start on a GPU downloads about 28 GB and then compiles.
HEALTHCHECK --start-period=60m --interval=15s --timeout=5s \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/readyz' % os.environ['WORLDENGINE_PORT'])"]
ENTRYPOINT ["worldengine"]
CMD ["serve"]
