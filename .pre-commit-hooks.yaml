- id: compilespec-validate
  name: compilespec validate
  description: Report every fault in compile specs.
  entry: compilespec validate
  language: python
  files: (^|[/._-])(compile)?spec\.(ya?ml|json)$
