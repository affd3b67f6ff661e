"""The settings of Glow's PyTorch loader, under Glow's names and with its effective defaults."""

from pydantic import StrictBool

from compilespec.core.declare.fields import setting
from compilespec.glow.envelope import GlowDocument
from compilespec.glow.values import Count, Int32, Int64, OpSet, Options, Size, UInt32


class LoaderSettings(GlowDocument):
    """Glow's GlowPyTorchLoaderSettings."""

    fusionPassEnabled: StrictBool = setting(False, doc="Whether TorchScript runs the fuser by itself.")
    dumpGlowDag: StrictBool = setting(False, doc="Draw the loaded graph as a DOT file.")
    opBlocklistStrVec: OpSet = setting((), doc="Operators that no fusion group may hold.")
    minFusionGroupSize: Size = setting(
        1, doc="Smaller groups are undone. Constants count; 0 sets no minimum."
    )
    maxFusionMergeSize: Size = setting(0, doc="The largest size that a merge may reach; 0 sets no limit.")
    fusionStartIndex: Int64 = setting(-1, doc="The first node that may be fused; negative for no bound.")
    fusionEndIndex: Int64 = setting(
        -1, doc="The node after the last that may be fused; negative for no bound."
    )
    convertToFP16: StrictBool = setting(False, doc="Run float32 operators in float16.")
    convertFusedToFP16: StrictBool = setting(
        False, doc="Hold the row scales of 8-bit embedding tables in float16."
    )
    printJITIndex: StrictBool = setting(False, doc="List the nodes with their indices during fusion.")
    ignoreDivRoundingArgs: StrictBool = setting(False, doc="Never read by Glow.")
    clipFP16: StrictBool = setting(False, doc="Saturate converted values to the float16 range.")
    clipFP16SkipInputs: StrictBool = setting(True, doc="Do not clip the inputs of operators or of the graph.")
    convertPlaceholdersToFP16: StrictBool = setting(
        True, doc="Include the graph's inputs in the float16 conversion."
    )
    convertConstantsToFP16: StrictBool = setting(True, doc="Include the weights in the float16 conversion.")
    forceFP16AccumSLS: StrictBool = setting(True, doc="Sum quantised embeddings in float16.")
    dumpFinalGlowGraph: StrictBool = setting(False, doc="Draw the compiled graph as a DOT file.")
    enableGlowTracing: StrictBool = setting(False, doc="Trace each run.")
    enableRemoveMutation: StrictBool = setting(
        True, doc="Make in-place operators functional ahead of fusion."
    )
    disableLayoutVerifying: StrictBool = setting(True, doc="Leave tensor layouts unchecked.")
    dumpOperatorInventory: StrictBool = setting(
        False, doc="Log how many of each operator were supported and fused."
    )
    numTracesPerDump: Size = setting(1, doc="Traces in each file; 0 writes only on a flush.")
    replicationCount: Count = setting(1, doc="Copies on each device.")
    backendSpecificOpts: Options = setting({}, doc="The backend's own options: key, value, key, value.")
    writeToOnnx: StrictBool = setting(False, doc="Save the model, and the tensors of every run.")
    onnxZipMode: StrictBool = setting(False, doc="Save the model as a zip, not as text.")
    writeOnnxToTmp: StrictBool = setting(False, doc="Save into the temporary folder.")
    onnxFileNamePrefix: str = setting("", doc="How saved files' names start; empty for a generated name.")
    jitVsGlowCompare: StrictBool = setting(
        False, doc="Log how each result differs from PyTorch's. Never fails."
    )
    backendOptionsFile: str = setting("", doc="A YAML file that replaces the backend's options.")
    saturateHost: StrictBool = setting(False, doc="Put a copy of the network on every device.")
    saturateKDevices: UInt32 = setting(0, doc="The number of devices to saturate; 0 for all.")
    randomizeConstants: StrictBool = setting(
        False, doc="Redraw the weights at random, in the graph that runs too."
    )
    writeWithoutRandomize: StrictBool = setting(False, doc="Allow the real weights to be saved.")
    backendName: str = setting("Interpreter", doc="The Glow backend.")
    numDevices: Int32 = setting(-1, doc="How many devices to set up; -1 takes those there, or one.")
    scanDevices: StrictBool = setting(False, doc="Use the devices that the backend finds.")
    runShapeInference: StrictBool = setting(
        False, doc="Work out each call's output shapes, and cut outputs to fit."
    )
    enableDebugFuser: StrictBool = setting(False, doc="Compile what the fuser groups, not the whole graph.")
    setIncludeLastOffsets: StrictBool = setting(
        True, doc="Turn on include_last_offset in every embedding bag."
    )
    debugContinuouslyVerifyDuringModelLoading: StrictBool = setting(
        False, doc="Check the graph as each node is added."
    )
    nominalBatchIdx: Int32 = setting(
        -1, doc="The input whose batch size picks a compiled graph; negative for none."
    )
    availableDevices: tuple[Int32, ...] = setting(
        (), doc="Positions of the devices that may be used; empty for any."
    )
    dumpFailedInputsToOnnxFiles: StrictBool = setting(False, doc="Save the inputs of a run that fails.")
    lazyCompile: StrictBool = setting(False, doc="Put off compiling until the first call.")
    enableDeviceTracing: StrictBool = setting(False, doc="Trace on the device from the start.")
    use_dag_optimizer: StrictBool = setting(False, doc="Turn on the DAG optimiser.")
    apl_parallelization_alg: str = setting("None", doc="How the DAG optimiser splits work.")
    apl_num_parallel_chunks: Int32 = setting(1, doc="Into how many parts it splits work.")
    saveGlowIRIntoONNX: StrictBool = setting(False, doc="Export the compiled graph, for ahead-of-time use.")
    loadGlowIRFromONNX: StrictBool = setting(False, doc="Start from an exported compiled graph.")
    skipProvisioning: StrictBool = setting(False, doc="Stop after compiling, with nothing on a device.")
    debugLayers: Int32 = setting(5, doc="How many levels of producers a load error prints.")
