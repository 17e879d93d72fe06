name: superglue/wsc-referent
description: "WSC as the T5 paper trains it: generate the noun that a pronoun refers to"
kind: generation
source:
  hub: aps/super_glue
  config: wsc.fixed
  train: train
  test: validation
  raw:
    reader: wsc
    folder: superglue/WSC
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
inputs: [text, span2_text, span2_index]
target: span1_text
details: label
train_where: {label: "1"}
prompts:
  default: {template: "wsc: {text}", preprocessor: wsc_pronoun}
  canonical: {template: "{text}", preprocessor: wsc_pronoun}
metrics: [referent_accuracy]
