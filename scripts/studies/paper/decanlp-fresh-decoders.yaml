description: >-
  Mueller, Andrews and Dredze (2022): DecaNLP with randomly initialized decoders.
base:
  tasks: [decanlp/sst, ../tasks/multinli.yaml, decanlp/iwslt, decanlp/cnn_dailymail, decanlp/wikisql,
    decanlp/squad, decanlp/srl, decanlp/zre, decanlp/schema]
  model: google/t5-v1_1-small
  steps: 20000
  batch_size: 16
  warmup: 0.025
  max_input_tokens: 256
  max_target_tokens: 256
  eval_every: 500
  lr: 5.0e-4
  keep_overlap: true
  conflict_every: 500
  conflict_large_batch: 1024
  reset_decoder: true
grid:
  family: [text-to-text, decoders]
seeds: 3
