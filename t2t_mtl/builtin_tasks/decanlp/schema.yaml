name: decanlp/schema
description: "MWSC: Winograd schemas as questions (Levesque et al. 2012; McCann et al. 2018)"
kind: span
source:
  hub: coref-data/mwsc_raw
  convert: schema
  train: train
  dev: validation
  test: test
  raw:
    reader: schema
    folder: decanlp/schema
    origin: https://github.com/salesforce/decaNLP (local_data/schema.txt)
    train: train
    dev: validation
    test: test
inputs: [context, question]
never_truncate: [question]
target: answer
span: {context: context}
prompts:
  default: "{context} {question}"
metrics: [em]
