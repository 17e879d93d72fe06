description: One run of each family on DecaNLP.
base:
  tasks: [decanlp]
  steps: 30
  batch_size: 4
  eval_limit: 50
  conflict_every: 0
  model: google-t5/t5-small
  eval_splits: [test]
  eval_every: 0
  checkpoint_every: 0
grid:
  family: [text-to-text, decoders, heads]
seeds: [0]
