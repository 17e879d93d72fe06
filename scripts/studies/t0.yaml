description: >-
  The T0 protocol of Sanh et al. (2022): training on many templates, and zero-shot rank classification of
  held-out tasks over all of theirs. No training task is inference, coreference, completion or word sense.
base:
  tasks: [glue/sst2, glue/cola, glue/mrpc, glue/qqp, superglue/boolq]
  eval_tasks: [superglue/rte, superglue/cb, superglue/copa, superglue/wic, superglue/wsc]
  model: google/t5-small-lm-adapt
  prompt_style: multiprompt
  eval_templates: all
  scoring: rank
  rank_tokens: t0
  mixing: proportional
  mixing_limit: 20000
  steps: 2000
  batch_size: 16
  max_input_tokens: 1024
  eval_splits: [test]
  eval_limit: 1000
  conflict_every: 0
variants:
  untrained: {steps: 0}
  multiprompt: {}
seeds: [0, 1, 2]
