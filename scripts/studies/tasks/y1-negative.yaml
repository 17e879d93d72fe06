name: negative
description: "Synthetic: tabular/y1 with b4 = -1.5, so its logit falls where y2 rises"
kind: classification
source:
  generator: y1
  options: {columns: 10, b4: -1.5, b3: 1}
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
labels: ["no", "yes"]
metrics: [auc, log_loss, accuracy]
