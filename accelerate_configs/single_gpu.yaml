# One process on one GPU, or on the CPU if there is none.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
# The first visible GPU is used. Name another here, or with CUDA_VISIBLE_DEVICES.
gpu_ids: all
num_machines: 1
num_processes: 1
# bf16 needs an Ampere GPU or newer; fp16 suits older ones.
mixed_precision: "no"
use_cpu: false
