name: rating
kind: regression
source:
  train: sentences.csv
  test: sentences_test.csv
inputs:
- text
- count
target: rating
