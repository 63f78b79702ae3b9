# docker compose -f docker/compose.yaml up --build
name: slotstack

services:
  train:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: slotstack
    entrypoint: [/opt/slotstack/docker/keep-training.sh]
    command: [train, delta_236m]
    init: true
    restart: unless-stopped  # so that the run resumes after a reboot
    stop_grace_period: 6m  # `slotstack train` gives its ranks five minutes to save
    shm_size: 8gb  # for NCCL
    ulimits:
      memlock: -1
    environment:  # passed on from your shell if they are set there
      - WANDB_API_KEY
      - WANDB_BASE_URL
      - WANDB_ENTITY
      - WANDB_MODE
      - HF_ENDPOINT
      - HF_TOKEN
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_DEFAULT_REGION
      - AWS_REGION
      - AWS_ENDPOINT_URL
      - AWS_ENDPOINT_URL_S3
      - NCCL_P2P_DISABLE
    volumes:
      - runs:/work/runs
      - cache:/home/trainer/.cache  # compiled code, the tokenizer and indexed sources
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  runs:
  cache:
