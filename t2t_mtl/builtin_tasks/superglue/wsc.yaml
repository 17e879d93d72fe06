name: superglue/wsc
description: "WSC: whether a pronoun refers to a noun (Levesque et al. 2011)"
kind: classification
source:
  hub: aps/super_glue
  config: wsc.fixed
  train: train
  test: validation
  submission: test
  raw:
    reader: wsc
    folder: superglue/WSC
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [text, span1_text, span1_index, span2_text, span2_index]
target: label
prompts:
  default: {template: "wsc text: {text}", preprocessor: wsc_spans}
  canonical: {template: "{text}", preprocessor: wsc_spans}
labels:
  default: ["False", "True"]
exact_labels: true
multiprompt: {promptsource: super_glue/wsc.fixed, evaluate: "GPT-3 Style"}
metrics: [accuracy]
submission: {file: WSC.jsonl, rows: 146, labels: ["False", "True"], ids: [idx]}
