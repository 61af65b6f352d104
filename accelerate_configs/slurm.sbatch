#!/bin/bash
# Any script on N nodes. Shortly before the time limit it saves, requeues itself and later goes on.
# Submit from the project's folder, with its environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 accelerate_configs/slurm.sbatch \
#       scripts/cifar100.py --recipe accurate --output-dir runs/accurate
#
#SBATCH --job-name=ddp-recipes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# Or the launcher would allow a save only 30 of the 120 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

# The launcher passes SIGTERM on to its workers, but would die of SIGUSR1.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

# Expanded on each node. GPUs are counted there too: an exclusive job holds all of a node's, but the step gets only
# those that were asked for.
launch='exec accelerate launch --machine_rank "$SLURM_NODEID" \
    --num_processes "$((SLURM_JOB_NUM_NODES * ${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}))" "$@"'
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" bash -c "$launch" launch \
    --config_file "${CONFIG_FILE:-accelerate_configs/multi_node.yaml}" \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --main_process_ip "$address" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    "$@" &
step=$!

wait $step
status=$?
if [[ $out_of_time ]]; then
    wait $step  # the signal ended the first wait; this one lasts until the checkpoint is written
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
