name: phrase
kind: span
source:
  train: sentences.csv
  test: sentences_test.csv
inputs:
- text
target: phrase
