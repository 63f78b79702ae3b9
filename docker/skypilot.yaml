# A managed spot job: SkyPilot rents another machine whenever one is lost, and the run resumes there.
# From the repository's root:
#   sky jobs launch docker/skypilot.yaml --env RUN=s3://bucket/run --secret WANDB_API_KEY
name: slotstack

resources:
  accelerators: H100:1
  use_spot: true
  disk_size: 100
  job_recovery:
    recover_on_exit_codes: [75]  # the source or the bucket was out of reach
    max_restarts_on_errors: 2

workdir: .

envs:
  RUN:  # required: an s3:// or gs:// URL, as the machine's disk is lost with it
  JOB: delta_236m

setup: |
  sudo apt-get update -qq && sudo apt-get install -y -qq g++
  uv venv --clear --python 3.12 ~/slotstack-venv
  uv pip install --python ~/slotstack-venv --requirement docker/requirements.txt .

run: |
  case "$RUN" in
    *://*) exec ~/slotstack-venv/bin/slotstack train "$JOB" "run.dir=$RUN" ;;
    *) echo "RUN must be a bucket's URL, or each new machine would start over" >&2; exit 2 ;;
  esac
