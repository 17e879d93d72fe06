name: demo/mood
description: "Synthetic: is a one-line review happy?"
kind: classification
source:
  generator: reviews
  splits:
    train: {rows: 500, seed: 7}
    dev: {rows: 100, seed: 8}
    test: {rows: 200, seed: 9}
inputs: [text]
target: mood
prompts:
  default: "mood review: {text}"
labels:
  default: [unhappy, happy]
metrics: [accuracy]
batch_share: 0.5
