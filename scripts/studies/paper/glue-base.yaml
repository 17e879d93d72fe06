description: >-
  Mueller, Andrews and Dredze (2022): GLUE with T5-base, with matched single-task baselines.
base:
  tasks: [glue]
  model: google/t5-v1_1-base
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
  text-to-text: {family: text-to-text}
seeds: 5
baselines: true
