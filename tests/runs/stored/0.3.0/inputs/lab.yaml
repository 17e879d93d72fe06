name: lab
source: lab.csv
inputs:
- heat
- time
- coating
targets:
  passed: classification
  strength: regression
