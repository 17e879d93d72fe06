name: tabular/y2
description: "Synthetic: a continuous response on a million rows, B1.X + noise"
kind: regression
source:
  generator: y2
  options: {columns: 10, noise: 1}
  splits:
    train: {rows: 1000000, seed: 1000000}
    dev: {rows: 2000, seed: 4000000}
    test: {rows: 5000, seed: 5000000}
inputs: [x1, x2, x3, x4, x5, x6, x7, x8, x9, x10]
target: y2
standardized: true
prompts:
  default:
    # A cell is its column's number and its quintile: 73 is x7 in the middle quintile. The target is then a sum
    # of token effects, which T5 learns much sooner than which number belongs to which column name.
    template: "y2 1{x1} 2{x2} 3{x3} 4{x4} 5{x5} 6{x6} 7{x7} 8{x8} 9{x9} 10{x10} z: none"
    bins: 5
  canonical:
    template: "1{x1} 2{x2} 3{x3} 4{x4} 5{x5} 6{x6} 7{x7} 8{x8} 9{x9} 10{x10}"
    bins: 5
  decimals:
    # The placeholder z gives each x the same position as in y1, from both the start and the end of the input.
    template: &named "y2 x1: {x1} x2: {x2} x3: {x3} x4: {x4} x5: {x5} x6: {x6} x7: {x7} x8: {x8} x9: {x9} x10:
      {x10} z: none"
    digits: 1
  integers: {template: *named, digits: 0}
  bins: {template: *named, bins: 9}
  sentence:
    template: "x1 is {x1}, x2 is {x2}, x3 is {x3}, x4 is {x4}, x5 is {x5}, x6 is {x6}, x7 is {x7}, x8 is
      {x8}, x9 is {x9}, x10 is {x10}, z is unknown. What is y2?"
multiprompt: {prompts: [default, integers, sentence], evaluate: default}
labels:
  default: {low: -3, high: 3, step: 1, predict: expectation}
metrics: [r2, rmse]
