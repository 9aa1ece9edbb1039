#!/bin/bash
# As requeue.sbatch, with one torchrun on each node:
#   sbatch --nodes=2 --gpus-per-node=8 requeue_torchrun.sbatch python train.py
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# A preemption signals torchrun itself, which would give the ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
exec trainhooks launch --hang-minutes="${HANG_MINUTES:-30}" -- srun --kill-on-bad-exit=1 torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${NPROC_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:${MASTER_PORT:-29400}" --rdzv-id="$SLURM_JOB_ID" \
    --no-python "$@"
