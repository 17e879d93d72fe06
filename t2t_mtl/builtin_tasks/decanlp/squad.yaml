name: decanlp/squad
description: "SQuAD 1.1: reading comprehension (Rajpurkar et al. 2016)"
kind: span
source:
  hub: rajpurkar/squad
  config: plain_text
  convert: squad
  train: train
  test: validation
  raw:
    reader: squad
    folder: decanlp/squad
    origin: https://rajpurkar.github.io/SQuAD-explorer/dataset/
    train: train-v1.1.json
    test: dev-v1.1.json
inputs: [context, question]
never_truncate: [question]
target: answer
references: answers
span: {context: context, start: answer_start}
prompts:
  default: "{context} {question}"
metrics: [nf1, nem]
