name: demo/y2
description: "Synthetic: an easy continuous response on four columns"
kind: regression
source:
  generator: y2
  options: {columns: 4, noise: 0.3}
  splits:
    train: {rows: 10000, seed: 4}
    dev: {rows: 100, seed: 5}
    test: {rows: 200, seed: 6}
inputs: [x1, x2, x3, x4]
target: y2
prompts:
  default:
    # The placeholder z gives each x the same offset from the end as in y1. T5 first learns to locate x by it.
    template: &named "y2 x1: {x1} x2: {x2} x3: {x3} x4: {x4} z: none"
    digits: 1
  integers: {template: *named, digits: 0}
  bins: {template: *named, bins: 9}
  sentence:
    template: "x1 is {x1}, x2 is {x2}, x3 is {x3}, x4 is {x4}, z is unknown. What is y2?"
multiprompt: {prompts: [default, integers, sentence], evaluate: default}
labels:
  default: {low: -3, high: 3, step: 0.5, predict: expectation}
metrics: [r2, rmse]
batch_share: 2
