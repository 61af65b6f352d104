# Several machines, with GPUs or without. Run the same command on each, changing only --machine_rank.
compute_environment: LOCAL_MACHINE
# Also right for CPUs: MULTI_CPU would run independent copies unless MPI is set up.
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
# The total over all machines. Keep it a multiple of num_machines: Accelerate rounds down.
num_processes: 2
# 0 on the machine that keeps the checkpoints and results, then 1, 2 and so on.
machine_rank: 0
# Replace with machine 0's address as the others reach it, or pass --main_process_ip.
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
