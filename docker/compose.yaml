# docker compose -f docker/compose.yaml up --build
name: slotstack

services:
  train:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: slotstack
    command: [train, delta_236m]
    init: true
    restart: on-failure:20  # each start resumes; the limit ends a job that can never work
    stop_grace_period: 6m  # `slotstack train` gives its ranks five minutes to save
    shm_size: 8gb  # for NCCL
    ulimits:
      memlock: -1
    environment:  # passed on from your shell if they are set there
      - WANDB_API_KEY
      - HF_TOKEN
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_ENDPOINT_URL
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
