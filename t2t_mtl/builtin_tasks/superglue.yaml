name: superglue
description: SuperGLUE (Wang et al. 2019)
average: superglue_score
tasks:
  - superglue/boolq
  - superglue/cb
  - superglue/copa
  - superglue/multirc
  - superglue/record
  - superglue/rte
  - superglue/wic
  - superglue/wsc
