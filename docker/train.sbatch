#!/usr/bin/env bash
# From the repository's root, with the environment active and runs/ on a shared disk:
#   sbatch docker/train.sbatch [key=value ...]
#SBATCH --job-name=slotstack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# Ten minutes before the limit, the run saves and stops. Slurm itself requeues a preempted job.
out_of_time=
trap 'out_of_time=1' USR1

run=${RUN:-runs/delta_236m}
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun slotstack train "${JOB:-jobs/delta_236m.yaml}" "$@" "run.dir=$run" ${RANKS:+--nproc "$RANKS"} \
    --nnodes "$SLURM_NNODES" --rdzv-endpoint "$first:29400" &
training=$!
if [ -z "$out_of_time" ]; then
    wait "$training" # the signal cuts this short
    code=$?
    [ -n "$out_of_time" ] || exit "$code"
fi

# A launch that is still starting cannot be stopped yet, so ask until the time is nearly up.
end=$(date +%s --date "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)")
while kill -0 "$training" 2>/dev/null && [ $((end - $(date +%s))) -gt 30 ]; do
    slotstack stop "$run" >/dev/null 2>&1
    sleep 2
done
if ! kill -0 "$training" 2>/dev/null; then
    wait "$training" || exit
    slotstack status "$run" --json | grep -q '"state": "done"' && exit 0
fi
exec scontrol requeue "$SLURM_JOB_ID"
