name: glue/rte
description: "RTE: textual entailment (Dagan et al. 2006 and later challenges)"
kind: classification
source:
  hub: nyu-mll/glue
  config: rte
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/RTE
    origin: https://gluebenchmark.com/tasks
    columns: {sentence1: sentence1, sentence2: sentence2, label: label}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence1, sentence2]
target: label
prompts:
  default: "rte sentence1: {sentence1} sentence2: {sentence2}"
labels:
  default: [entailment, not_entailment]
  nonsemantic-no-overlap: [w, v]
multiprompt: {promptsource: glue/rte, evaluate: "does the claim… follow the fact…"}
metrics: [accuracy]
submission: {file: RTE.tsv, rows: 3000, labels: [entailment, not_entailment]}
