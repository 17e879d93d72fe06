name: demo/topic
description: "Synthetic: what is a one-line review about?"
kind: classification
source:
  generator: reviews
  splits:
    train: {rows: 500, seed: 10}
    dev: {rows: 100, seed: 11}
    test: {rows: 200, seed: 12}
inputs: [text]
target: topic
prompts:
  default: "topic review: {text}"
labels:
  default: [food, arts, gadgets]
metrics: [accuracy]
batch_share: 0.5
