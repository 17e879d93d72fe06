description: Prompt style by label style, on three GLUE tasks.
base:
  tasks: [glue/sst2, glue/qqp, glue/mnli]
  steps: 60
  batch_size: 8
  eval_limit: 250
  conflict_every: 0
  model: google-t5/t5-small
  eval_splits: [test]
  eval_every: 0
  checkpoint_every: 0
grid:
  prompt_style: [default, canonical]
  label_style: [default, nonsemantic-overlap, nonsemantic-no-overlap]
variants:
  "": {}
  multiprompt: {prompt_style: multiprompt, label_style: multiprompt}
seeds: [0, 1, 2]
