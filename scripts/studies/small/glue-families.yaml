description: The three families on GLUE, with matched single-task baselines.
base:
  tasks: [glue]
  steps: 60
  batch_size: 8
  eval_limit: 250
  conflict_every: 20
  conflict_large_batch: 64
  model: google-t5/t5-small
  eval_splits: [test]
  eval_every: 0
  checkpoint_every: 0
variants:
  text-to-text: {family: text-to-text}
  decoders: {family: decoders}
  heads: {family: heads}
seeds: [0, 1, 2]
baselines: true
