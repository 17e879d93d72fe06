name: superglue/record
description: "ReCoRD: the entity that completes a query about news (Zhang et al. 2018)"
kind: span
source:
  hub: aps/super_glue
  config: record
  convert: record
  train: train
  test: validation
  submission: test
  raw:
    reader: record
    folder: superglue/ReCoRD
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [passage, query, entities]
never_truncate: [query]
target: answer
references: answers
train_on_each_reference: true
span: {context: passage}
prompts:
  default:
    template: "record query: {query} entities: {entities} passage: {passage}"
    preprocessor: record
multiprompt:
  promptsource: super_glue/record
  # The other templates ask for the whole completed query instead of the entity.
  templates:
    - "Can you figure out…"
    - "In the question above, the placeholder stands for"
    - "What could the placeholder be?"
    - "Which one is the placeholder?"
    - choose_between
    - corrupted
    - exercise
    - pick_one_option
    - "the placeholder refers to…"
    - trying_to_decide
  evaluate: "the placeholder refers to…"
metrics: [nf1, nem]
submission: {file: ReCoRD.jsonl, rows: 10000, ids: [idx]}
