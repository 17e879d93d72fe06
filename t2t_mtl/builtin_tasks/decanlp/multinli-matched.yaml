name: decanlp/multinli-matched
description: "MultiNLI: the matched test set alone (Williams et al. 2018)"
kind: classification
source:
  hub: nyu-mll/multi_nli
  convert: multinli
  test: validation_matched
  raw:
    reader: multinli
    folder: decanlp/multinli/multinli_1.0
    origin: https://www.nyu.edu/projects/bowman/multinli/multinli_1.0.zip
    test: multinli_1.0_dev_matched.jsonl
trained_as: decanlp/multinli
inputs: [premise, hypothesis]
never_truncate: [hypothesis]
target: label
prompts:
  default: 'Premise: "{premise}" Hypothesis: "{hypothesis}" -- entailment, neutral, or contradiction?'
labels:
  default: [entailment, neutral, contradiction]
metrics: [em]
