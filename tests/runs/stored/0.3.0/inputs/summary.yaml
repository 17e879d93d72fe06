name: summary
kind: generation
source:
  train: sentences.csv
  test: sentences_test.csv
inputs:
- text
target: summary
