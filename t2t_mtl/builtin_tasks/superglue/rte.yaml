name: superglue/rte
description: "RTE: textual entailment (Dagan et al. 2006 and later challenges)"
kind: classification
source:
  hub: aps/super_glue
  config: rte
  train: train
  test: validation
  submission: test
  raw:
    reader: superglue
    folder: superglue/RTE
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [premise, hypothesis]
target: label
prompts:
  default: "rte hypothesis: {hypothesis} premise: {premise}"
labels:
  default: [entailment, not_entailment]
exact_labels: true
multiprompt: {promptsource: super_glue/rte, evaluate: "GPT-3 style"}
metrics: [accuracy]
submission: {file: RTE.jsonl, rows: 3000, labels: [entailment, not_entailment], ids: [idx]}
