name: glue/mnli-mm
description: "MNLI: inference, tested on other genres (Williams et al. 2018)"
kind: classification
source:
  hub: nyu-mll/glue
  config: mnli
  test: validation_mismatched
  submission: test_mismatched
  raw:
    reader: glue
    folder: glue/MNLI
    origin: https://gluebenchmark.com/tasks
    columns: {premise: sentence1, hypothesis: sentence2, label: gold_label}
    test: dev_mismatched.tsv
    submission: test_mismatched.tsv
trained_as: glue/mnli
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
submission: {file: MNLI-mm.tsv, rows: 9847, labels: [entailment, neutral, contradiction]}
