"""The `glow` section."""

from typing import Annotated, Any

from pydantic import Field

from compilespec.core.declare.fields import setting
from compilespec.core.settings import Settings

INT64_MAX = 2**63 - 1
_Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class GlowSettings(Settings):
    """Glow's settings that mean nothing to other backends, kept so that no document loses any."""

    brief_help = True

    fusion_pass_enabled: bool = setting(False, doc="Whether TorchScript runs the fuser by itself.")
    dump_glow_dag: bool = setting(False, doc="Draw the loaded graph as a DOT file.")
    convert_fused_to_fp16: bool = setting(
        False, doc="Hold the row scales of 8-bit embedding tables in float16."
    )
    print_jit_index: bool = setting(False, doc="List the nodes with their indices during fusion.")
    ignore_div_rounding_args: bool = setting(False, doc="Never read by Glow.")
    clip_fp16_skip_inputs: bool = setting(True, doc="Do not clip the inputs of operators or of the graph.")
    convert_placeholders_to_fp16: bool = setting(
        True, doc="Include the graph's inputs in the float16 conversion."
    )
    convert_constants_to_fp16: bool = setting(True, doc="Include the weights in the float16 conversion.")
    force_fp16_accum_sls: bool = setting(True, doc="Sum quantised embeddings in float16.")
    dump_final_glow_graph: bool = setting(False, doc="Draw the compiled graph as a DOT file.")
    enable_glow_tracing: bool = setting(False, doc="Trace each run.")
    enable_remove_mutation: bool = setting(True, doc="Make in-place operators functional ahead of fusion.")
    disable_layout_verifying: bool = setting(True, doc="Leave tensor layouts unchecked.")
    dump_operator_inventory: bool = setting(
        False, doc="Log how many of each operator were supported and fused."
    )
    num_traces_per_dump: int = setting(
        1, doc="Traces in each file; 0 writes only on a flush.", ge=0, le=INT64_MAX
    )
    write_to_onnx: bool = setting(False, doc="Save the model, and the tensors of every run.")
    onnx_zip_mode: bool = setting(False, doc="Save the model as a zip, not as text.")
    write_onnx_to_tmp: bool = setting(False, doc="Save into the temporary folder.")
    onnx_file_name_prefix: str = setting("", doc="How saved files' names start; empty for a generated name.")
    jit_vs_glow_compare: bool = setting(False, doc="Log how each result differs from PyTorch's. Never fails.")
    backend_options_file: str = setting("", doc="A YAML file that replaces the backend's options.")
    saturate_host: bool = setting(False, doc="Put a copy of the network on every device.")
    saturate_k_devices: int = setting(
        0, doc="The number of devices to saturate; 0 for all.", ge=0, le=2**32 - 1
    )
    randomize_constants: bool = setting(
        False, doc="Redraw the weights at random, in the graph that runs too."
    )
    write_without_randomize: bool = setting(False, doc="Allow the real weights to be saved.")
    num_devices: _Int32 = setting(-1, doc="How many devices to set up; -1 takes those there, or one.")
    scan_devices: bool = setting(False, doc="Use the devices that the backend finds.")
    run_shape_inference: bool = setting(
        False, doc="Work out each call's output shapes, and cut outputs to fit."
    )
    enable_debug_fuser: bool = setting(False, doc="Compile what the fuser groups, not the whole graph.")
    set_include_last_offsets: bool = setting(True, doc="Turn on include_last_offset in every embedding bag.")
    debug_continuously_verify_during_model_loading: bool = setting(
        False, doc="Check the graph as each node is added."
    )
    nominal_batch_idx: _Int32 = setting(
        -1, doc="The input whose batch size picks a compiled graph; negative for none."
    )
    available_devices: tuple[_Int32, ...] = setting(
        (), doc="Positions of the devices that may be used; empty for any."
    )
    dump_failed_inputs_to_onnx_files: bool = setting(False, doc="Save the inputs of a run that fails.")
    enable_device_tracing: bool = setting(False, doc="Trace on the device from the start.")
    use_dag_optimizer: bool = setting(False, doc="Turn on the DAG optimiser.")
    apl_parallelization_alg: str = setting("None", doc="How the DAG optimiser splits work.")
    apl_num_parallel_chunks: _Int32 = setting(1, doc="Into how many parts it splits work.")
    save_glow_ir_into_onnx: bool = setting(False, doc="Export the compiled graph, for ahead-of-time use.")
    load_glow_ir_from_onnx: bool = setting(False, doc="Start from an exported compiled graph.")
    skip_provisioning: bool = setting(False, doc="Stop after compiling, with nothing on a device.")
    debug_layers: _Int32 = setting(5, doc="How many levels of producers a load error prints.")
    enable_serialize: bool = setting(False, doc="Store the compiled code in the module.")
    enable_deserialize: bool = setting(False, doc="Never applied by Glow.")
    use_max_size_compilation: bool = setting(False, doc="Serve every call from the one compiled graph.")
    enable_convert_8bit_fused_to_fp32: bool = setting(
        False, doc="Hold the row scales of 8-bit embedding tables in float32."
    )
    enable_convert_4bit_fused_to_fp32: bool = setting(
        False, doc="Hold the row scales of 4-bit embedding tables in float32."
    )
    skip_bias_fp32tofp16_convert: bool = setting(False, doc="Never applied by Glow.")

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        values = ((name, getattr(self, name), field.default) for name, field in self._section.fields.items())
        return {name: value for name, value, default in values if value != default}
