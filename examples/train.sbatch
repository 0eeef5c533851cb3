#!/bin/bash
# sbatch examples/train.sbatch RECIPE [OPTIONS]
#
# sft, the recipe and SFT_HOME must be at the same paths on every node. Start sft once, and without
# srun: it starts a rank for each of the job's GPUs itself.
#SBATCH --job-name=sft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Slurm requeues a job that is preempted or loses a node. This adds one that runs out of time.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

sft run "$@" &
wait $!
