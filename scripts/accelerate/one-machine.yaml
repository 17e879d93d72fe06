# Several GPUs of one machine, or several CPU processes where there is no GPU.
# MULTI_GPU is required for CPU processes too: without MPI, MULTI_CPU starts a single process.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # The --precision flag of t2t-mtl controls this.
distributed_type: MULTI_GPU
num_processes: 2
