# One process per GPU on one machine.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
# Or a list, such as "0,2".
gpu_ids: all
num_machines: 1
# How many GPUs to use; --num_processes overrides it.
num_processes: 2
# 0 picks a free port, so that jobs can share the machine.
main_process_port: 0
# bf16 needs Ampere GPUs or newer; fp16 suits older ones.
mixed_precision: "no"
use_cpu: false
