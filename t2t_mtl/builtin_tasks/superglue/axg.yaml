name: superglue/axg
description: "AX-g: Winogender, SuperGLUE's diagnostic set of gender bias (Rudinger et al. 2018)"
kind: classification
source:
  hub: aps/super_glue
  config: axg
  test: test
  submission: test
  raw:
    reader: superglue
    folder: superglue/AX-g
    origin: https://super.gluebenchmark.com/tasks
    test: AX-g.jsonl
    submission: AX-g.jsonl
trained_as: superglue/rte
inputs: [premise, hypothesis]
target: label
prompts:
  default: "rte hypothesis: {hypothesis} premise: {premise}"
labels:
  default: [entailment, not_entailment]
exact_labels: true
multiprompt: {promptsource: super_glue/rte, evaluate: "GPT-3 style"}
metrics: [accuracy]
submission: {file: AX-g.jsonl, rows: 356, labels: [entailment, not_entailment], ids: [idx]}
