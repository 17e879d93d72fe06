name: decanlp/wikisql
description: "WikiSQL: from a question to a query (Zhong et al. 2017)"
kind: generation
source:
  hub: Salesforce/wikisql
  revision: refs/convert/parquet
  folder: default
  convert: wikisql
  train: train
  dev: validation
  test: test
  raw:
    reader: wikisql
    folder: decanlp/wikisql/data
    origin: https://github.com/salesforce/WikiSQL (data.tar.bz2)
    train: train.jsonl
    dev: dev.jsonl
    test: test.jsonl
    test_may_be_absent: true
inputs: [columns, question]
never_truncate: [question]
target: answer
details: query
prompts:
  default: >-
    The table has columns {columns} and key words MAX, MIN, COUNT, SUM, AVG, =, >, <, OP, SELECT, WHERE, AND,
    COL, TABLE, CAPTION, PAGE, SECTION, OP, COND, QUESTION, AGG, AGGOPS, CONDOPS-- {question}
    What is the translation from English to SQL?
  canonical: >-
    The table has columns {columns} and key words MAX, MIN, COUNT, SUM, AVG, =, >, <, OP, SELECT, WHERE, AND,
    COL, TABLE, CAPTION, PAGE, SECTION, OP, COND, QUESTION, AGG, AGGOPS, CONDOPS-- {question}
metrics: [lfem]
