"""A launcher that drives its own InferenceSession from a spec. It forgets `replicas`, and is told so."""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime

import compilespec

spec = compilespec.load(sys.argv[1], overrides=sys.argv[2:])
try:
    with compilespec.track(spec, strict=True) as tracked:
        options = compilespec.native_options(tracked.settings)
        session = onnxruntime.InferenceSession(tracked.settings.model, **options)
        threads = session.get_session_options().intra_op_num_threads
        tracked.confirm("backend_options.intra_op_num_threads", threads)
except compilespec.SpecError as error:
    sys.exit(str(error))

print(tracked.report)
[output] = session.run(None, {"input_ids": np.zeros((2, 8), np.int64)})
print(output.shape)
