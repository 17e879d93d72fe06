name: superglue/multirc
description: "MultiRC: questions with several correct answers (Khashabi et al. 2018)"
kind: classification
source:
  hub: aps/super_glue
  config: multirc
  convert: multirc
  train: train
  test: validation
  submission: test
  raw:
    reader: multirc
    folder: superglue/MultiRC
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [paragraph, question, answer]
never_truncate: [question, answer]
target: label
details: question_idx
group: question_idx
disjoint: paragraph_key
prompts:
  default:
    template: "multirc question: {question} answer: {answer} paragraph: {paragraph}"
    preprocessor: multirc
labels:
  default: ["False", "True"]
exact_labels: true
multiprompt: {promptsource: super_glue/multirc, evaluate: "is… a correct answer?"}
metrics: [f1, group_em]
submission: {file: MultiRC.jsonl, rows: 9693, ids: [paragraph_idx, question_idx, answer_idx]}
