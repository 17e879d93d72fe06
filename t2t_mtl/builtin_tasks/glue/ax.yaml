name: glue/ax
description: "GLUE's diagnostic set, for submissions only (Wang et al. 2019)"
kind: classification
source:
  hub: nyu-mll/glue
  config: ax
  submission: test
  raw:
    reader: glue
    folder: glue/diagnostic
    origin: https://gluebenchmark.com/tasks
    columns: {premise: sentence1, hypothesis: sentence2, label: gold_label}
    submission: diagnostic.tsv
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
submission: {file: AX.tsv, rows: 1104, labels: [entailment, neutral, contradiction]}
