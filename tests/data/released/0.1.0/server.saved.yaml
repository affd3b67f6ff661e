bc_version: 2
compile:
  bc_version: 1
  backend: eager
  backend_options:
    a:
    - 1
    - {b: true}
pool:
  size: 4
spare:
  queue: 2
mode: throughput
level: loud
priority: 2
routes:
- /b
- {prefix: /a, weight: 2.0}
labels:
  team: search
limits:
  bytes: 5
extra:
  nested:
    'on': 'yes'
    list: [1, 2.5]
tags: [a, b]
size: [3, 4]
ratio: 0.5
timeout: PT1M30S
memory: 2048
log: logs/server.txt
