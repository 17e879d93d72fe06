name: glue/qqp
description: "QQP: do two Quora questions ask the same? (Iyer et al. 2017)"
kind: classification
source:
  hub: nyu-mll/glue
  config: qqp
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/QQP
    origin: https://gluebenchmark.com/tasks
    columns: {question1: question1, question2: question2, label: is_duplicate}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [question1, question2]
target: label
prompts:
  default: "qqp question1: {question1} question2: {question2}"
labels:
  default: [not_duplicate, duplicate]
  nonsemantic-no-overlap: ["n", m]
multiprompt: {promptsource: glue/qqp, evaluate: "same thing"}
metrics: [accuracy, f1]
submission: {file: QQP.tsv, rows: 390965, labels: ["0", "1"]}
