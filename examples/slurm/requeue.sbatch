#!/bin/bash
# Run a training command until it has finished, through time limits, preemptions, crashes and hangs:
#   sbatch requeue.sbatch python train.py
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec trainhooks launch --hang-minutes="${HANG_MINUTES:-30}" -- srun --kill-on-bad-exit=1 "$@"
