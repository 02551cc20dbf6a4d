#!/bin/bash
# The 2025 paper's run: 4 nodes of 4 GPUs. Make the datasets first, with generate.slurm.
#
#     sbatch examples/train.slurm
#
# The run saves itself shortly before the time limit and goes back in the queue, to resume where it
# stopped. It also saves when it is pre-empted. The folders must be on a shared file system.
#SBATCH --job-name=gwkernels-train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m gwkernels.train paper-2025 \
    --data data/train --validation data/validation --output runs/paper-2025 \
    --minutes 230 --json > "report-$SLURM_JOB_ID.json" || exit

if grep -q '"ended": "time budget"' "report-$SLURM_JOB_ID.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
