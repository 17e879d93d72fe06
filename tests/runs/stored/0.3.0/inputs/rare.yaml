name: rare
kind: classification
source:
  train: sentences_small.csv
  test: sentences_test.csv
inputs:
- text
target: animal
