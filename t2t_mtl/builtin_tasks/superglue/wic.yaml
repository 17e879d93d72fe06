name: superglue/wic
description: "WiC: whether a word has one sense in two sentences (Pilehvar and Camacho-Collados 2019)"
kind: classification
source:
  hub: aps/super_glue
  config: wic
  train: train
  test: validation
  submission: test
  raw:
    reader: superglue
    folder: superglue/WiC
    origin: https://super.gluebenchmark.com/tasks
    train: train.jsonl
    test: val.jsonl
    submission: test.jsonl
inputs: [sentence1, sentence2, word, start1, end1]
target: label
prompts:
  default: "wic sentence1: {sentence1} sentence2: {sentence2} word: {word}"
  canonical: "{sentence1} {sentence2} {word}"
  harness:
    template: "Sentence 1: {sentence1}\nSentence 2: {sentence2}\nQuestion: Is the word '{word}' used in the same
      way in the two sentences above?\nAnswer:"
    preprocessor: wic_harness
    choices: ["no", "yes"]
labels:
  default: ["False", "True"]
exact_labels: true
multiprompt: {promptsource: super_glue/wic, evaluate: GPT-3-prompt}
metrics: [accuracy]
submission: {file: WiC.jsonl, rows: 1400, labels: ["false", "true"], ids: [idx]}
