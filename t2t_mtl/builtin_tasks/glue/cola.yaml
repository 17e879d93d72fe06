name: glue/cola
description: "CoLA: is the sentence grammatical? (Warstadt et al. 2018)"
kind: classification
source:
  hub: nyu-mll/glue
  config: cola
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/CoLA
    origin: https://gluebenchmark.com/tasks
    columns: {sentence: sentence|3, label: label|1}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence]
target: label
prompts:
  default: "cola sentence: {sentence}"
labels:
  default: [unacceptable, acceptable]
  nonsemantic-no-overlap: [z, y]
multiprompt: {promptsource: glue/cola, evaluate: "is_this_correct"}
metrics: [matthews, accuracy]
submission: {file: CoLA.tsv, rows: 1063, labels: ["0", "1"]}
