# Usage: t2t-mtl taskonomy --config THIS_FILE
tasks: [glue]
model: google-t5/t5-small
budget: 3
steps: 120
readout_rows: 256
eval_limit: 200
