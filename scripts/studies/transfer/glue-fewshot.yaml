# Usage: t2t-mtl fewshot --config THIS_FILE
tasks: [glue/sst2, glue/qqp, glue/qnli, glue/mrpc]
model: google-t5/t5-small
# This checkpoint was trained on GLUE, so a prompt that names the task would leak that supervision.
prompt_style: canonical
steps: 15
batch_size: 8
shots: [0, 2, 10]
repeats: 3
eval_limit: 100
