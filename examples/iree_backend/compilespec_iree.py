"""IREE as a backend, with typed options at their second version."""

from importlib.metadata import version
from typing import ClassVar, Literal

from compilespec import Compiled, Settings, error, setting, warning


class Options(Settings):
    bc_version = 2
    # The first version had a switch where there are now levels, and compiled for any processor.
    migrations: ClassVar = {
        1: lambda old: old.move("optimize", "opt_level", lambda on: "O2" if on else "O0").default(
            "target_cpu", "generic"
        )
    }

    opt_level: Literal["O0", "O1", "O2", "O3"] = setting("O2", doc="How hard the compiler optimises.")
    target_cpu: str = setting("host", doc="LLVM's name of the processor to compile for.", min_length=1)
    flags: tuple[str, ...] = setting((), doc="More flags for iree-compile.")

    def check(self):
        for index, flag in enumerate(self.flags):
            if not flag.startswith("--"):
                yield error("iree-flag", "this is no flag", ("flags", index), hint=f"write --{flag}")


class Iree:
    requires = ("iree.compiler", "iree.runtime", "onnx")
    arrays = "numpy"
    formats = ("torch", "onnx")
    devices = ("local-task", "local-sync", "cpu")
    precisions = ("float32",)
    options = Options

    def version(self):
        return version("iree-base-compiler")

    def find_devices(self):
        return list(self.devices)

    def check(self, spec, model):
        if spec.replicas > 1 and "local-task" in spec.devices:
            message = "each replica on local-task starts a thread for every core"
            yield warning("iree-oversubscribed", message, "replicas", hint="write devices: [local-sync]")

    def compile(self, group, target):
        import numpy as np
        import onnx
        from iree import compiler, runtime
        from iree.compiler import ir
        from iree.compiler.extras import onnx_importer

        options = target.options
        flags = [f"--iree-opt-level={options.opt_level}", f"--iree-llvmcpu-target-cpu={options.target_cpu}"]
        flags += options.flags

        def write(path):
            graph = onnx.shape_inference.infer_shapes(onnx.load(group.onnx_file()), data_prop=True)
            described = onnx_importer.ModelInfo(graph)
            module = described.create_module(context=ir.Context()).operation
            onnx_importer.NodeImporter.define_function(described.main_graph, module).import_all()
            arguments = {"input_type": "onnx", "target_backends": ["llvm-cpu"], "extra_args": flags}
            path.write_bytes(compiler.compile_str(module.get_asm(), **arguments))

        file = group.cached_file("model.vmfb", write)  # The options are part of its key.
        driver = "local-task" if target.device == "cpu" else target.device
        module = runtime.load_vm_flatbuffer(file.read_bytes(), driver=driver)
        function = module[next(name for name in module.vm_module.function_names if name.isidentifier())]

        def run(inputs):
            results = function(*map(np.asarray, inputs))
            return [each.to_host().copy() for each in (results if isinstance(results, tuple) else [results])]

        def after_fork():
            raise RuntimeError("IREE's threads stayed in the parent")

        return Compiled(run=run, device=target.device, precision="float32", after_fork=after_fork)
