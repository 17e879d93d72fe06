name: glue/mrpc
description: "MRPC: are two news sentences paraphrases? (Dolan and Brockett 2005)"
kind: classification
source:
  hub: nyu-mll/glue
  config: mrpc
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/MRPC
    origin: https://gluebenchmark.com/tasks
    columns: {sentence1: "#1 String", sentence2: "#2 String", label: Quality}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence1, sentence2]
target: label
prompts:
  default: "mrpc sentence1: {sentence1} sentence2: {sentence2}"
labels:
  default: [not_equivalent, equivalent]
  nonsemantic-no-overlap: [r, q]
multiprompt: {promptsource: glue/mrpc, evaluate: "same thing"}
metrics: [accuracy, f1]
submission: {file: MRPC.tsv, rows: 1725, labels: ["0", "1"]}
