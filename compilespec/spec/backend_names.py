"""The names of the backends that are known without looking for plug-ins."""

BUILT_IN_BACKENDS = ("eager", "inductor", "onnxruntime", "openvino", "executorch")
GLOW_BACKENDS = ("Interpreter", "CPU", "OpenCL", "Habana", "NNPI")


def canonical_backend(name: str) -> str:
    letters = "".join(filter(str.isalnum, name.lower()))
    known = (each for each in (*BUILT_IN_BACKENDS, *GLOW_BACKENDS) if each.lower() == letters)
    return next(known, name)
