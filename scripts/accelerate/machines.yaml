# Several machines. On each one, pass its --machine_rank and the --main_process_ip of machine 0.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # The --precision flag of t2t-mtl controls this.
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2 # The total over all machines.
main_process_port: 29500
rdzv_backend: static
same_network: true
