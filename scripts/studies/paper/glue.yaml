description: >-
  Mueller, Andrews and Dredze (2022): the three families on GLUE, with matched single-task baselines.
base:
  tasks: [glue]
  model: google/t5-v1_1-small
  steps: 20000
  batch_size: 16
  warmup: 0.025
  max_input_tokens: 256
  max_target_tokens: 16
  eval_every: 500
  lr: 5.0e-4
  keep_overlap: true
  conflict_every: 500
  conflict_large_batch: 1024
variants:
  canonical: {family: heads, head_lr_factor: 1, standardize_targets: false}
  decoders: {family: decoders}
  text-to-text: {family: text-to-text}
seeds: 3
baselines: true
