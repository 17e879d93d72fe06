tasks: [demo]
model: google-t5/t5-small
steps: 100
batch_size: 12
lr: 1.0e-3
eval_splits: [test]
eval_untrained: true
eval_every: 0
