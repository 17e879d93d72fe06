name: glue/wnli
description: "WNLI: Winograd schemas as entailment (Levesque et al. 2011)"
kind: classification
source:
  hub: nyu-mll/glue
  config: wnli
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/WNLI
    origin: https://gluebenchmark.com/tasks
    columns: {sentence1: sentence1, sentence2: sentence2, label: label}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence1, sentence2]
target: label
prompts:
  default: "wnli sentence1: {sentence1} sentence2: {sentence2}"
labels:
  default: [not_entailment, entailment]
  nonsemantic-no-overlap: [j, i]
multiprompt: {promptsource: glue/wnli, evaluate: "mean"}
metrics: [accuracy]
submission: {file: WNLI.tsv, rows: 146, labels: ["0", "1"]}
