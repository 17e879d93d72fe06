name: animal
kind: classification
source: sentences.csv
inputs:
- text
- count
target: animal
