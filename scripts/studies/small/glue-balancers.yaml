description: Summed gradients against PCGrad and CAGrad, on four GLUE tasks.
base:
  tasks: [glue/cola, glue/sst2, glue/stsb, glue/rte]
  steps: 40
  batch_size: 8
  eval_limit: 250
  conflict_every: 0
  model: google-t5/t5-small
  eval_splits: [test]
  eval_every: 0
  checkpoint_every: 0
grid:
  balancer: [sum, pcgrad, cagrad]
seeds: [0, 1, 2]
