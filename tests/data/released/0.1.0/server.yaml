bc_version: 2
compile: {backend: eager, backend_options: {a: [1, {b: true}]}}
pool: {size: 4}
spare: {queue: 2}
mode: Throughput
level: LOUD
priority: 2
routes: [/b, {prefix: /a, weight: 2}]
labels: {team: search}
limits: {bytes: 5}
extra: {nested: {on: yes, list: [1, 2.5]}}
tags: [b, a]
size: [3, 4]
ratio: 0.5
timeout: 90
memory: 2KiB
log: logs/server.txt
