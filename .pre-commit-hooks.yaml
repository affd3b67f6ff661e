- id: compilespec-validate
  name: compilespec validate
  description: Check the compile specs that a change affects.
  # pre-commit installs no torch, and so has no list of Inductor's options.
  entry: compilespec validate --changed --ignore options-unchecked
  language: python
  files: (?i)\.(ya?ml|json|pt2|onnx|npz)$
  always_run: true  # or a commit that only deletes files would skip it
  require_serial: true
- id: compilespec-upgrade
  name: compilespec upgrade
  description: Rewrite settings files at the current version.
  entry: compilespec upgrade --changed
  language: python
  files: (^|[/._-])(compile)?spec\.(ya?ml|json)$
  require_serial: true
