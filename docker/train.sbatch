#!/usr/bin/env bash
# From the repository's root, with the environment active and runs/ on a shared disk:
#   sbatch docker/train.sbatch [key=value ...]
#SBATCH --job-name=slotstack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300
run=${RUN:-runs/delta_236m}
lead=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Ten minutes before the limit, the run saves and stops. Slurm itself requeues a preempted job.
out_of_time=
trap 'out_of_time=1; slotstack stop "$run"' USR1

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS:-gpu}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$lead:29400" \
    --rdzv-id "$SLURM_JOB_ID" "${JOB:-jobs/delta_236m.yaml}" "$@" "run.dir=$run" &
wait $!
code=$?

if [ -n "$out_of_time" ]; then
    wait # the signal cut the first wait short
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
