"""Where each of Glow's settings lives in a `CompileSpec`. Both conversions and the docs follow this."""

from typing import NamedTuple


class Home(NamedTuple):
    """A setting's path in a `CompileSpec`, and its keys in Glow's two root documents."""

    path: str
    loader_key: str | None
    # In a CompilationSpec: its part, where "group" is any CompilationGroupSettings, and its key.
    part: str | None = None
    spec_key: str | None = None

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(self.path.split("."))


HOMES = (
    Home("fusion.blocklist", "opBlocklistStrVec", "fuser_settings", "op_blacklist"),
    Home("fusion.min_group_size", "minFusionGroupSize", "fuser_settings", "min_fusion_group_size"),
    Home("fusion.max_group_size", "maxFusionMergeSize", "fuser_settings", "max_fusion_merge_size"),
    Home("fusion.start_index", "fusionStartIndex", "fuser_settings", "fusion_start_index"),
    Home("fusion.end_index", "fusionEndIndex", "fuser_settings", "fusion_end_index"),
    Home("precision.compute", "convertToFP16", "group", "convert_to_fp16"),
    Home("precision.clip", "clipFP16", "group", "clip_fp16"),
    Home("replicas", "replicationCount", "group", "replication_count"),
    Home("backend_options", "backendSpecificOpts", "group", "backend_specific_opts"),
    Home("backend", "backendName", "settings", "glow_backend"),
    Home("lazy", "lazyCompile"),
    Home("glow.fusion_pass_enabled", "fusionPassEnabled"),
    Home("glow.dump_glow_dag", "dumpGlowDag"),
    Home("glow.convert_fused_to_fp16", "convertFusedToFP16", "group", "convert_fused_to_fp16"),
    Home("glow.print_jit_index", "printJITIndex"),
    Home("glow.ignore_div_rounding_args", "ignoreDivRoundingArgs"),
    Home("glow.clip_fp16_skip_inputs", "clipFP16SkipInputs"),
    Home("glow.convert_placeholders_to_fp16", "convertPlaceholdersToFP16"),
    Home("glow.convert_constants_to_fp16", "convertConstantsToFP16"),
    Home("glow.force_fp16_accum_sls", "forceFP16AccumSLS"),
    Home("glow.dump_final_glow_graph", "dumpFinalGlowGraph"),
    Home("glow.enable_glow_tracing", "enableGlowTracing"),
    Home("glow.enable_remove_mutation", "enableRemoveMutation"),
    Home("glow.disable_layout_verifying", "disableLayoutVerifying"),
    Home("glow.dump_operator_inventory", "dumpOperatorInventory"),
    Home("glow.num_traces_per_dump", "numTracesPerDump"),
    Home("glow.write_to_onnx", "writeToOnnx"),
    Home("glow.onnx_zip_mode", "onnxZipMode"),
    Home("glow.write_onnx_to_tmp", "writeOnnxToTmp"),
    Home("glow.onnx_file_name_prefix", "onnxFileNamePrefix"),
    Home("glow.jit_vs_glow_compare", "jitVsGlowCompare"),
    Home("glow.backend_options_file", "backendOptionsFile"),
    Home("glow.saturate_host", "saturateHost"),
    Home("glow.saturate_k_devices", "saturateKDevices", "group", "num_devices_to_use"),
    Home("glow.randomize_constants", "randomizeConstants"),
    Home("glow.write_without_randomize", "writeWithoutRandomize"),
    Home("glow.num_devices", "numDevices"),
    Home("glow.scan_devices", "scanDevices"),
    Home("glow.run_shape_inference", "runShapeInference"),
    Home("glow.enable_debug_fuser", "enableDebugFuser", "settings", "enable_fuser"),
    Home("glow.set_include_last_offsets", "setIncludeLastOffsets"),
    Home("glow.debug_continuously_verify_during_model_loading", "debugContinuouslyVerifyDuringModelLoading"),
    Home("glow.nominal_batch_idx", "nominalBatchIdx"),
    Home("glow.available_devices", "availableDevices"),
    Home("glow.dump_failed_inputs_to_onnx_files", "dumpFailedInputsToOnnxFiles"),
    Home("glow.enable_device_tracing", "enableDeviceTracing"),
    Home("glow.use_dag_optimizer", "use_dag_optimizer", "settings", "use_dag_optimizer"),
    Home("glow.apl_parallelization_alg", "apl_parallelization_alg", "settings", "apl_parallelization_alg"),
    Home("glow.apl_num_parallel_chunks", "apl_num_parallel_chunks", "settings", "apl_num_parallel_chunks"),
    Home("glow.save_glow_ir_into_onnx", "saveGlowIRIntoONNX"),
    Home("glow.load_glow_ir_from_onnx", "loadGlowIRFromONNX"),
    Home("glow.skip_provisioning", "skipProvisioning"),
    Home("glow.debug_layers", "debugLayers"),
    Home("glow.enable_serialize", None, "settings", "enable_serialize"),
    Home("glow.enable_deserialize", None, "settings", "enable_deserialize"),
    Home("glow.use_max_size_compilation", None, "settings", "use_max_size_compilation"),
    Home("glow.enable_convert_8bit_fused_to_fp32", None, "group", "enable_convert_8bit_fused_to_fp32"),
    Home("glow.enable_convert_4bit_fused_to_fp32", None, "group", "enable_convert_4bit_fused_to_fp32"),
    Home("glow.skip_bias_fp32tofp16_convert", None, "group", "skip_bias_fp32tofp16_convert"),
)

# What does the job of one of Glow's own settings here.
COUNTERPARTS = {
    "randomize_constants": "use `dump --randomize-weights`",
    "write_without_randomize": "a dump has the true weights unless you use `dump --randomize-weights`",
    "write_to_onnx": "use `dump -o NAME.onnx`, and --randomize-weights to hide the weights",
    "onnx_zip_mode": "the extension of `dump -o` chooses the format",
    "write_onnx_to_tmp": "use `dump -o` to say where the file goes",
    "onnx_file_name_prefix": "use `dump -o` to name the file",
    "save_glow_ir_into_onnx": "use `dump -o NAME.onnx`, which holds standard operators",
    "dump_glow_dag": "use `compilespec plan --format dot`",
    "dump_final_glow_graph": "use `compilespec plan --format dot`",
    "dump_operator_inventory": "use `compilespec inspect`",
}

GLOW_SPELLINGS = {
    **{key: home.path for home in HOMES for key in (home.loader_key, home.spec_key) if key},
    "compilation_groups": "profiles",
    "fuser_settings": "fusion",
}
