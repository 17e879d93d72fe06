name: superglue/cb
description: "CB: the CommitmentBank, entailment of embedded clauses (de Marneffe et al. 2019)"
kind: classification
source:
  hub: aps/super_glue
  config: cb
  train: train
  test: validation
  submission: test
  raw:
    reader: superglue
    folder: superglue/CB
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [premise, hypothesis]
target: label
prompts:
  default: "cb hypothesis: {hypothesis} premise: {premise}"
  harness:
    template: "{premise}\nQuestion: {hypothesis}. True, False, or Neither?\nAnswer:"
    choices: ["True", "False", "Neither"]
labels:
  default: [entailment, contradiction, neutral]
exact_labels: true
multiprompt: {promptsource: super_glue/cb, evaluate: "GPT-3 style"}
metrics: [f1_all_classes, accuracy]
submission: {file: CB.jsonl, rows: 250, labels: [entailment, contradiction, neutral], ids: [idx]}
