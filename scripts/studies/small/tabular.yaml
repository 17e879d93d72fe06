description: The synthetic tables y1 and y2, with the text-to-text, heads and numeric families.
base:
  tasks: [tabular]
  eval_splits: [test]
  eval_limit: 500
  eval_every: 0
  checkpoint_every: 0
  conflict_every: 0
variants:
  text: {model: google-t5/t5-small, steps: 120}
  heads: {model: google-t5/t5-small, steps: 120, family: heads, prompt_style: default}
  numbers: {family: numeric}
seeds: [0, 1, 2]
