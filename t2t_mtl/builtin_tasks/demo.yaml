name: demo
description: Small synthetic tables and texts that need no download
tasks: [demo/y1, demo/y2, demo/mood, demo/topic]
