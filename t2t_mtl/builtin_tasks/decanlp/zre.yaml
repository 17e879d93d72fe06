name: decanlp/zre
description: "QA-ZRE: zero-shot relation extraction, fold 0 (Levy et al. 2017)"
kind: span
source:
  hub: community-datasets/qa_zre
  revision: f659301d65a033b69ce7bdfa881baeb770971771
  convert: zre
  # The Hub concatenates ten folds, which partition the relations differently. These slices select fold 0.
  files:
    train: data/train-00000-of-00005.parquet
    validation: data/validation-00000-of-00001.parquet
    test: data/test-00000-of-00001.parquet
  train: train[:840000]
  dev: validation[:600]
  test: test[:12000]
  raw:
    reader: zre
    folder: decanlp/zre/relation_splits
    origin: https://nlp.cs.washington.edu/zeroshot/relation_splits.tar.bz2
    train: train.0
    dev: dev.0
    test: test.0
inputs: [context, question]
never_truncate: [question]
target: answer
disjoint: relation
span: {context: context, text: first_answer, no_answer: unanswerable}
prompts:
  default: "{context} {question}"
metrics: [cf1, precision, recall]
