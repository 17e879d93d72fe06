name: glue
description: GLUE without WNLI, and with MNLI's second test set
tasks:
  - glue/cola
  - glue/sst2
  - glue/mrpc
  - glue/stsb
  - glue/qqp
  - glue/mnli
  - glue/mnli-mm
  - glue/qnli
  - glue/rte
