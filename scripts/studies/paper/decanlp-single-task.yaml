description: >-
  Mueller, Andrews and Dredze (2022): the single-task runs on DecaNLP, with a lower learning rate and no prompts.
base:
  groups: [decanlp/sst, ../tasks/multinli.yaml, decanlp/iwslt, decanlp/cnn_dailymail, decanlp/wikisql,
    decanlp/squad, decanlp/srl, decanlp/zre, decanlp/schema]
  model: google/t5-v1_1-small
  steps: 20000
  batch_size: 16
  warmup: 0.025
  max_input_tokens: 256
  max_target_tokens: 256
  eval_every: 500
  lr: 3.0e-4
  keep_overlap: true
variants:
  canonical, alone: {family: heads, head_lr_factor: 1, standardize_targets: false}
  text-to-text, alone: {family: text-to-text, prompt_style: canonical}
seeds: 3
