name: superglue/boolq
description: "BoolQ: yes/no questions about a passage (Clark et al. 2019)"
kind: classification
source:
  hub: aps/super_glue
  config: boolq
  train: train
  test: validation
  submission: test
  raw:
    reader: superglue
    folder: superglue/BoolQ
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [passage, question]
never_truncate: [question]
target: label
prompts:
  default: "boolq passage: {passage} question: {question}"
  harness:
    template: "{passage}\nQuestion: {question}?\nAnswer:"
    choices: ["no", "yes"]
labels:
  default: ["False", "True"]
exact_labels: true
multiprompt: {promptsource: super_glue/boolq, evaluate: "GPT-3 Style"}
metrics: [accuracy]
submission: {file: BoolQ.jsonl, rows: 3245, labels: ["false", "true"], ids: [idx]}
