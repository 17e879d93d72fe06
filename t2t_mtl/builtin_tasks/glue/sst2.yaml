name: glue/sst2
description: "SST-2: sentiment of film reviews (Socher et al. 2013)"
kind: classification
source:
  hub: nyu-mll/glue
  config: sst2
  train: train
  test: validation
  submission: test
  raw:
    reader: glue
    folder: glue/SST-2
    origin: https://gluebenchmark.com/tasks
    columns: {sentence: sentence, label: label}
    train: train.tsv
    test: dev.tsv
    submission: test.tsv
inputs: [sentence]
target: label
prompts:
  default: "sst2 sentence: {sentence}"
labels:
  default: [negative, positive]
  nonsemantic-no-overlap: [l, k]
multiprompt: {promptsource: glue/sst2, evaluate: "positive negative after"}
metrics: [accuracy]
submission: {file: SST-2.tsv, rows: 1821, labels: ["0", "1"]}
