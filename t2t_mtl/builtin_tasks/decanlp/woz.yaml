name: decanlp/woz
description: "WOZ 2.0: the change in a dialogue's state (Wen et al. 2017)"
kind: generation
source:
  hub: PolyAI/woz_dialogue
  revision: refs/convert/parquet
  folder: en
  convert: woz
  train: train
  dev: validation
  test: test
  raw:
    reader: woz
    folder: decanlp/woz
    origin: https://github.com/nmrksic/neural-belief-tracker (data/woz/)
    train: woz_train_en.json
    dev: woz_validate_en.json
    test: woz_test_en.json
inputs: [context]
target: answer
group: dialogue
details: dialogue
prompts:
  default: "{context} What is the change in state?"
metrics: [dsem, turn_goal, turn_request]
