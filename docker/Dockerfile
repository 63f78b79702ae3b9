# Build from the repository's root:  docker build -f docker/Dockerfile -t slotstack .
# CUDA's libraries come with torch's pinned wheels, and the driver with the NVIDIA runtime.
# Another base needs apt, and Python 3.12 with pip and its headers.
ARG BASE=docker.io/library/python:3.12-slim-bookworm
FROM ${BASE}

# torch.compile needs a C++ compiler. Debian drops old versions, so it cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

COPY docker/requirements.txt /opt/requirements.txt
RUN pip install --no-cache-dir --requirement /opt/requirements.txt

COPY . /opt/slotstack
RUN pip install --no-cache-dir --no-deps /opt/slotstack \
    && useradd --create-home --uid 1000 trainer \
    && install -d -o trainer -g trainer /work /work/runs /home/trainer/.cache

USER 1000
WORKDIR /work
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
ENTRYPOINT ["slotstack"]
CMD ["train", "delta_236m"]
