# Real DDP on one machine's CPUs, over gloo. Change the count with --num_processes.
compute_environment: LOCAL_MACHINE
# Not a slip: MULTI_CPU starts one process unless MPI is set up, while this starts them all.
distributed_type: MULTI_GPU
# Ids that no GPU has hide any that are present. Accelerate insists on at least two.
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
# 0 picks a free port, so that jobs can share the machine.
main_process_port: 0
# bf16 is faster on some recent CPUs, and slower on the rest. scripts/doctor.py says if it would help on yours.
mixed_precision: "no"
use_cpu: false
