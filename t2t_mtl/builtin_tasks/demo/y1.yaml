name: demo/y1
description: "Synthetic: an easy binary response on four columns and z"
kind: classification
source:
  generator: y1
  options: {columns: 4, b4: 4, b3: 1}
  splits:
    train: {rows: 1000, seed: 1}
    dev: {rows: 100, seed: 2}
    test: {rows: 200, seed: 3}
inputs: [x1, x2, x3, x4, z]
target: y1
prompts:
  default:
    template: &named "y1 x1: {x1} x2: {x2} x3: {x3} x4: {x4} z: {z}"
    digits: 1
  integers: {template: *named, digits: 0}
  bins: {template: *named, bins: 9}
  sentence:
    template: "x1 is {x1}, x2 is {x2}, x3 is {x3}, x4 is {x4}, z is {z}. Is y1 positive?"
multiprompt: {prompts: [default, integers, sentence], evaluate: default}
labels:
  default: ["-1.0", "1.0"]
metrics: [auc, log_loss, accuracy]
