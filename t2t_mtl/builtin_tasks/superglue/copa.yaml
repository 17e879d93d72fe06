name: superglue/copa
description: "COPA: the more plausible cause or effect (Roemmele et al. 2011)"
kind: classification
source:
  hub: aps/super_glue
  config: copa
  train: train
  test: validation
  submission: test
  raw:
    reader: superglue
    folder: superglue/COPA
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [premise, question, choice1, choice2]
target: label
prompts:
  default: "copa choice1: {choice1} choice2: {choice2} premise: {premise} question: {question}"
  harness:
    template: "{premise} {question}"
    preprocessor: copa_harness
    # Rank scoring adds another space, so that a continuation starts with two, as in lm-evaluation-harness.
    choices: [" {choice1}", " {choice2}"]
labels:
  default: [choice1, choice2]
exact_labels: true
multiprompt: {promptsource: super_glue/copa, evaluate: plausible_alternatives}
metrics: [accuracy]
submission: {file: COPA.jsonl, rows: 500, ids: [idx]}
