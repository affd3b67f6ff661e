- id: compilespec-validate
  name: compilespec validate
  description: Report every fault in compile specs.
  entry: compilespec validate
  language: python
  files: (^|[/._-])(compile)?spec\.(ya?ml|json)$
- id: compilespec-upgrade
  name: compilespec upgrade
  description: Rewrite settings files at the current version.
  entry: compilespec upgrade
  language: python
  files: (^|[/._-])(compile)?spec\.(ya?ml|json)$
  require_serial: true
