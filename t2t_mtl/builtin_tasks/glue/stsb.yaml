name: glue/stsb
description: "STS-B: similarity of two sentences, 0 to 5 (Cer et al. 2017)"
kind: regression
source:
  hub: nyu-mll/glue
  config: stsb
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/STS-B
    origin: https://gluebenchmark.com/tasks
    columns: {sentence1: sentence1, sentence2: sentence2, label: score}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence1, sentence2]
target: label
prompts:
  default: "stsb sentence1: {sentence1} sentence2: {sentence2}"
labels:
  default: {low: 0, high: 5, step: 0.2}
multiprompt: {promptsource: glue/stsb, evaluate: "rank"}
metrics: [spearman, pearson]
submission: {file: STS-B.tsv, rows: 1379}
