#!/bin/bash
# Any script on N nodes. Shortly before the time limit it saves, requeues itself and later goes on.
# Submit from the project's folder, with its environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 accelerate_configs/slurm.sbatch scripts/cifar100.py --recipe accurate
#
#SBATCH --job-name=ddp-recipes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

per_node=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# The launcher passes SIGTERM on to its workers, but would die of SIGUSR1.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

# The single quotes leave SLURM_NODEID to be expanded on each node.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${CONFIG_FILE:-accelerate_configs/multi_node.yaml}" \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * per_node))" \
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
