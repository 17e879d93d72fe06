name: tabular/y1
description: "Synthetic: a binary response on 30 rows, logit = b4 (B1.X) + b3 z"
kind: classification
source:
  generator: y1
  options: {columns: 10, b4: 1.5, b3: 1}
  splits:
    train: {rows: 30, seed: 0}
    dev: {rows: 2000, seed: 3000000}
    test: {rows: 20000, seed: 2000000}
inputs: [x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, z]
target: y1
standardized: true
prompts:
  default:
    template: "y1 1{x1} 2{x2} 3{x3} 4{x4} 5{x5} 6{x6} 7{x7} 8{x8} 9{x9} 10{x10} z: {z}"
    bins: 5
  canonical:
    template: "1{x1} 2{x2} 3{x3} 4{x4} 5{x5} 6{x6} 7{x7} 8{x8} 9{x9} 10{x10} {z}"
    bins: 5
  decimals:
    template: &named "y1 x1: {x1} x2: {x2} x3: {x3} x4: {x4} x5: {x5} x6: {x6} x7: {x7} x8: {x8} x9: {x9} x10:
      {x10} z: {z}"
    digits: 1
  integers: {template: *named, digits: 0}
  bins: {template: *named, bins: 9}
  sentence:
    template: "x1 is {x1}, x2 is {x2}, x3 is {x3}, x4 is {x4}, x5 is {x5}, x6 is {x6}, x7 is {x7}, x8 is
      {x8}, x9 is {x9}, x10 is {x10}, z is {z}. Is y1 positive?"
multiprompt: {prompts: [default, integers, sentence], evaluate: default}
labels:
  # y2 generates neither word, so the model must learn the sign of b4 from the 30 examples.
  default: ["no", "yes"]
metrics: [auc, log_loss, accuracy]
