name: decanlp/cnn_dailymail
description: "CNN/DailyMail: news summaries (Hermann et al. 2015; See et al. 2017)"
kind: generation
source:
  hub: abisee/cnn_dailymail
  config: 3.0.0
  convert: cnn_dailymail
  train: train
  dev: validation
  test: test
  raw:
    reader: cnn_dailymail
    folder: decanlp
    origin: https://cs.nyu.edu/~kcho/DMQA/ (stories) and https://github.com/abisee/cnn-dailymail (lists)
    train: cnn/cnn/cnn_wayback_training_urls.txt+dailymail/dailymail/dailymail_wayback_training_urls.txt
    dev: cnn/cnn/cnn_wayback_validation_urls.txt+dailymail/dailymail/dailymail_wayback_validation_urls.txt
    test: cnn/cnn/cnn_wayback_test_urls.txt+dailymail/dailymail/dailymail_wayback_test_urls.txt
    test_may_be_absent: true
inputs: [context]
target: answer
prompts:
  default: "{context} What is the summary?"
metrics: [rouge, rouge1, rouge2, rouge_l]
beams: 4
