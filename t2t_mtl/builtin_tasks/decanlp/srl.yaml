name: decanlp/srl
description: "QA-SRL: semantic roles as questions (He et al. 2015)"
kind: span
source:
  hub: luheng/qa_srl
  revision: refs/convert/parquet
  folder: plain_text
  convert: srl
  train: train
  dev: validation
  test: test
  raw:
    reader: srl
    folder: decanlp/srl
    origin: https://dada.cs.washington.edu/qasrl/data/
    train: wiki1.train.qa
    dev: wiki1.dev.qa
    test: wiki1.test.qa
inputs: [context, question]
never_truncate: [question]
target: answer
references: answers
span: {context: context}
prompts:
  default: "{context} {question}"
metrics: [nf1, nem]
