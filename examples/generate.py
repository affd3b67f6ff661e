"""Speeds up a language model's own `generate`, in one line."""

from transformers import pipeline

import compilespec

pipe = pipeline("text-generation", "distilbert/distilgpt2")

compilespec.compile(pipe.model, compilespec.CompileSpec(backend="onnxruntime"))

print(pipe("The best thing about a small model is", max_new_tokens=30)[0]["generated_text"])
print(compilespec.report_of(pipe.model)["graphs"].note)
