name: decanlp
description: The Natural Language Decathlon (McCann et al. 2018)
total: decascore
tasks:
  - decanlp/squad
  - decanlp/iwslt
  - decanlp/cnn_dailymail
  - decanlp/multinli
  - decanlp/sst
  - decanlp/srl
  - decanlp/zre
  - decanlp/woz
  - decanlp/wikisql
  - decanlp/schema
