name: decanlp/iwslt
description: "IWSLT 2016: TED talks from English to German (Cettolo et al. 2012)"
kind: generation
source:
  hub: IWSLT/iwslt2017
  revision: c18a4f81a47ae6fa079fe9d32db288ddde38451d
  archive: data/2017-01-trnted/texts/en/de/en-de.zip
  substitute: the Hub has the 2017 release, where decaNLP has that of 2016
  train: en-de/train.tags.en-de.*
  dev: en-de/IWSLT17.TED.tst2013.en-de.*.xml
  test: en-de/IWSLT17.TED.tst2014.en-de.*.xml
  raw:
    reader: iwslt
    folder: decanlp/iwslt
    origin: https://wit3.fbk.eu (release 2016-01, en-de.tgz)
    train: en-de/train.tags.en-de.*
    dev: en-de/IWSLT16.TED.tst2013.en-de.*.xml
    test: en-de/IWSLT16.TED.tst2014.en-de.*.xml
inputs: [context]
target: answer
prompts:
  default: "{context} Translate from English to German"
metrics: [bleu]
beams: 4
