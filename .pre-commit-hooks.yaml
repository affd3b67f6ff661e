- id: compilespec-validate
  name: compilespec validate
  description: Report every fault in the compile specs that a change reaches.
  entry: compilespec validate --changed
  language: python
  files: (?i)\.(ya?ml|json|pt2|onnx|npz)$
  require_serial: true
- id: compilespec-upgrade
  name: compilespec upgrade
  description: Rewrite settings files at the current version.
  entry: compilespec upgrade
  language: python
  files: (^|[/._-])(compile)?spec\.(ya?ml|json)$
  require_serial: true
