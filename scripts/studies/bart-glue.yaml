description: >-
  Joint against single-task training of BART, which has seen no supervised data, as text and with heads.
base:
  tasks: [glue/sst2, glue/qqp, glue/stsb]
  model: facebook/bart-base
  precision: fp32
  steps: 100
  batch_size: 16
  warmup: 0.1
  schedule: linear
  max_input_tokens: 96
  eval_limit: 1000
  eval_splits: [test]
  eval_every: 0
  checkpoint_every: 0
  # Later in the run, the mean gradients of the heads family are too small to be told from noise.
  conflict_steps: [20]
  conflict_large_batch: 1024
tune:
  lr: [3.0e-5, 1.0e-4]
variants:
  text-to-text: {family: text-to-text}
  heads: {family: heads}
seeds: [0, 1, 2]
baselines: true
