#!/bin/bash
#SBATCH --nodes=16 --ntasks-per-node=1 --cpus-per-task=64 --exclusive
# Starts Ray on each node of a Slurm allocation, and runs train.py. It has not been run on a real Slurm cluster.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
head=$(hostname --ip-address | cut -d' ' -f1)
others=$((SLURM_JOB_NUM_NODES - 1))

ray start --head --node-ip-address="$head" --port=6379 --num-cpus=$((SLURM_CPUS_PER_TASK - 2))
srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --no-kill \
    ray start --address="$head:6379" --num-cpus="$SLURM_CPUS_PER_TASK" --block &

export RAY_ADDRESS="$head:6379"
# Wait for every node: the default number of workers comes from the CPUs that are free when the group is made.
python -c "
import os, time, ray
ray.init()
while len(ray.nodes()) < int(os.environ['SLURM_JOB_NUM_NODES']):
    time.sleep(1)"
python train.py
