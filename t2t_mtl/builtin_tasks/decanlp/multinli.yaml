name: decanlp/multinli
description: "MultiNLI: inference, matched and mismatched together (Williams et al. 2018)"
kind: classification
source:
  hub: nyu-mll/multi_nli
  convert: multinli
  train: train
  test: validation_matched+validation_mismatched
  raw:
    reader: multinli
    folder: decanlp/multinli/multinli_1.0
    origin: https://www.nyu.edu/projects/bowman/multinli/multinli_1.0.zip
    train: multinli_1.0_train.jsonl
    test: multinli_1.0_dev_matched.jsonl+multinli_1.0_dev_mismatched.jsonl
inputs: [premise, hypothesis]
never_truncate: [hypothesis]
target: label
prompts:
  default: 'Premise: "{premise}" Hypothesis: "{hypothesis}" -- entailment, neutral, or contradiction?'
labels:
  default: [entailment, neutral, contradiction]
metrics: [em]
