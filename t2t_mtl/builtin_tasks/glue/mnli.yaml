name: glue/mnli
description: "MNLI: inference, tested on the genres of training (Williams et al. 2018)"
kind: classification
source:
  hub: nyu-mll/glue
  config: mnli
  train: train
  test: validation_matched
  submission: test_matched
  raw:
    reader: glue
    folder: glue/MNLI
    origin: https://gluebenchmark.com/tasks
    columns: {premise: sentence1, hypothesis: sentence2, label: gold_label}
    train: train.tsv
    test: dev_matched.tsv
    submission: test_matched.tsv
inputs: [premise, hypothesis]
target: label
prompts:
  default: "mnli hypothesis: {hypothesis} premise: {premise}"
labels:
  default: [entailment, neutral, contradiction]
  nonsemantic-overlap: [z, x, y]
  nonsemantic-no-overlap: [u, t, s]
multiprompt: {promptsource: glue/mnli, evaluate: "justified in saying"}
metrics: [accuracy]
submission: {file: MNLI-m.tsv, rows: 9796, labels: [entailment, neutral, contradiction]}
