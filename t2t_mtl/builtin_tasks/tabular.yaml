name: tabular
description: Two synthetic tables that share one linear index
tasks: [tabular/y1, tabular/y2]
