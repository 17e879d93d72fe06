name: glue/qnli
description: "QNLI: does the sentence answer the question? (Rajpurkar et al. 2016)"
kind: classification
source:
  hub: nyu-mll/glue
  config: qnli
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/QNLI
    origin: https://gluebenchmark.com/tasks
    columns: {question: question, sentence: sentence, label: label}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [question, sentence]
never_truncate: [question]
target: label
prompts:
  default: "qnli question: {question} sentence: {sentence}"
labels:
  default: [entailment, not_entailment]
  nonsemantic-no-overlap: [p, o]
multiprompt: {promptsource: glue/qnli, evaluate: "based only on"}
metrics: [accuracy]
submission: {file: QNLI.tsv, rows: 5463, labels: [entailment, not_entailment]}
