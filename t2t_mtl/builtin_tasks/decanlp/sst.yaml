name: decanlp/sst
description: "SST: sentiment of whole sentences (Socher et al. 2013)"
kind: classification
source:
  hub: SetFit/sst2
  convert: sst
  substitute: the Hub's copy is reported to be lower-cased and tokenized, unlike decaNLP's
  train: train
  dev: validation
  test: test
  raw:
    reader: sst
    folder: decanlp/sst
    origin: https://github.com/openai/generating-reviews-discovering-sentiment (data/)
    train: train_binary_sent.csv
    dev: dev_binary_sent.csv
    test: test_binary_sent.csv
inputs: [context]
target: label
prompts:
  default: "{context} Is this review negative or positive?"
labels:
  default: [negative, positive]
metrics: [em]
