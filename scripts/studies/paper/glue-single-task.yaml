description: >-
  Mueller, Andrews and Dredze (2022): the single-task runs on GLUE, with a lower learning rate and no prompts.
base:
  groups: [glue/cola, glue/sst2, glue/mrpc, glue/stsb, glue/qqp, [glue/mnli, glue/mnli-mm], glue/qnli, glue/rte]
  model: google/t5-v1_1-small
  steps: 20000
  batch_size: 16
  warmup: 0.025
  max_input_tokens: 256
  max_target_tokens: 16
  eval_every: 500
  lr: 3.0e-4
  keep_overlap: true
variants:
  canonical, alone: {family: heads, head_lr_factor: 1, standardize_targets: false}
  text-to-text, alone: {family: text-to-text, prompt_style: canonical}
seeds: 3
