name: superglue/axb
description: "AX-b: SuperGLUE's broad-coverage diagnostic set (Wang et al. 2019)"
kind: classification
source:
  hub: aps/super_glue
  config: axb
  convert: axb
  test: test
  submission: test
  raw:
    reader: axb
    folder: superglue/AX-b
    origin: https://super.gluebenchmark.com/tasks
    test: AX-b.jsonl
    submission: AX-b.jsonl
trained_as: superglue/rte
inputs: [premise, hypothesis]
target: label
prompts:
  default: "rte hypothesis: {hypothesis} premise: {premise}"
labels:
  default: [entailment, not_entailment]
exact_labels: true
multiprompt: {promptsource: super_glue/rte, evaluate: "GPT-3 style"}
metrics: [matthews, accuracy]
submission: {file: AX-b.jsonl, rows: 1104, labels: [entailment, not_entailment], ids: [idx]}
