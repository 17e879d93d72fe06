# One GPU, or one process on the CPU where there is none.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # The --precision flag of t2t-mtl controls this.
distributed_type: "NO"
num_processes: 1
