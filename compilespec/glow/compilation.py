"""Glow's CompilationSpec and its parts, and how Glow applies one to its loader settings."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic import StrictBool

from compilespec.core.declare.fields import setting
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.keypath import KeyPath
from compilespec.glow.envelope import GlowDocument
from compilespec.glow.loader import LoaderSettings
from compilespec.glow.values import INT32_MAX, UINT32_MAX, Count, Int64, OpName, Options, Size

_QUANTISED_CODES = (12, 13, 14, 16, 17)


class InputSpec(GlowDocument):
    """One input tensor."""

    elem_type: int = setting(doc="The element type, as a c10 ScalarType code.", ge=0, le=45)
    dims: tuple[Size, ...] = setting(doc="The shape.")
    scale: float | None = setting(None, doc="The step of a quantised type.", gt=0)
    offset: Int64 | None = setting(None, doc="The zero point of a quantised type.")

    def __post_init__(self) -> None:
        absent = [name for name in ("scale", "offset") if getattr(self, name) is None]
        faults = []
        if self.elem_type in _QUANTISED_CODES:
            faults = [error("missing-key", "a quantised type needs this", (name,)) for name in absent]
        elif len(absent) < 2:
            message = "only a quantised type takes scale and offset, and it takes both"
            faults = [error("bad-quantisation", message, ("offset" if absent else "scale",))]
        if faults:
            raise SpecError(faults)


class CompilationSpecSettings(GlowDocument):
    """What holds for the whole method."""

    glow_backend: str = setting(doc="The Glow backend.", min_length=1)
    enable_fuser: StrictBool = setting(False, doc="Compile what the fuser groups, and no compilation group.")
    use_dag_optimizer: StrictBool = setting(False, doc="Turn on the DAG optimiser.")
    enable_serialize: StrictBool = setting(False, doc="Store the compiled code in the module.")
    enable_deserialize: StrictBool = setting(False, doc="Never applied by Glow.")
    apl_parallelization_alg: str = setting(
        "ParallelizeCVHeuristicData", doc="How the DAG optimiser splits work."
    )
    apl_num_parallel_chunks: Int64 = setting(2, doc="Into how many parts it splits work.")
    use_max_size_compilation: StrictBool = setting(False, doc="Serve every call from the one compiled graph.")


class CompilationGroupSettings(GlowDocument):
    """Precision, devices and options. A group inherits nothing but the number of devices."""

    convert_to_fp16: StrictBool = setting(False, doc="Run float32 operators in float16.")
    clip_fp16: StrictBool = setting(False, doc="Saturate converted values to the float16 range.")
    convert_fused_to_fp16: StrictBool = setting(False, doc="Hold 8-bit tables' row scales in float16.")
    enable_convert_8bit_fused_to_fp32: StrictBool = setting(
        False, doc="Hold 8-bit tables' row scales in float32."
    )
    enable_convert_4bit_fused_to_fp32: StrictBool = setting(
        False, doc="Hold 4-bit tables' row scales in float32."
    )
    skip_bias_fp32tofp16_convert: StrictBool = setting(False, doc="Never applied by Glow.")
    num_devices_to_use: Int64 = setting(-1, doc="The number of devices to saturate, when positive.")
    replication_count: Count = setting(1, doc="Copies on each device.")
    backend_specific_opts: Options = setting({}, doc="The backend's own options: key, value, key, value.")


class FuserSettings(GlowDocument):
    """What the fuser may group."""

    op_blacklist: tuple[OpName, ...] = setting((), doc="Operators that no fusion group may hold.")
    min_fusion_group_size: Int64 = setting(-1, doc="Smaller groups are undone, when positive.")
    max_fusion_merge_size: Int64 = setting(-1, doc="The largest size that a merge may reach, when positive.")
    fusion_start_index: Int64 = setting(-1, doc="The first node that may be fused; negative for no bound.")
    fusion_end_index: Int64 = setting(
        -1, doc="The node after the last that may be fused; negative for no bound."
    )


class CompilationGroup(GlowDocument):
    """Call signatures that share their settings."""

    settings: CompilationGroupSettings = setting(doc="The settings of every input set here.")
    input_sets: tuple[tuple[InputSpec, ...], ...] = setting(doc="A list of inputs for each signature.")


class CompilationSpec(GlowDocument):
    """How Glow is to compile one method."""

    compilation_groups: tuple[CompilationGroup, ...] = setting(doc="What is compiled in advance.")
    settings: CompilationSpecSettings = setting(doc="What holds for the whole method.")
    fuser_settings: FuserSettings = setting(doc="What the fuser may group.")
    default_compilation_group_settings: CompilationGroupSettings = setting(doc="For graphs in no group.")

    def __post_init__(self) -> None:
        if faults := list(self._values_that_would_wrap()):
            raise SpecError(faults)

    def resolve(self, group: int | None = None) -> LoaderSettings:
        """The loader settings that Glow would use: the base, or those of the group at this index."""
        settings, fuser = self.settings, self.fuser_settings
        values: dict[str, Any] = {
            "backendName": settings.glow_backend,
            "enableDebugFuser": settings.enable_fuser,
            "use_dag_optimizer": settings.use_dag_optimizer,
            "apl_parallelization_alg": settings.apl_parallelization_alg,
            "apl_num_parallel_chunks": settings.apl_num_parallel_chunks,
            "opBlocklistStrVec": fuser.op_blacklist,
            "fusionStartIndex": fuser.fusion_start_index,
            "fusionEndIndex": fuser.fusion_end_index,
        }
        if fuser.min_fusion_group_size > 0:
            values["minFusionGroupSize"] = fuser.min_fusion_group_size
        if fuser.max_fusion_merge_size > 0:
            values["maxFusionMergeSize"] = fuser.max_fusion_merge_size
        base = _applied(self.default_compilation_group_settings, LoaderSettings(**values))
        if group is None:
            return base
        if not 0 <= group < len(self.compilation_groups):
            message = f"there is no group {group}: there are {len(self.compilation_groups)}"
            raise SpecError(error("bad-value", message, ("compilation_groups",)))
        return _applied(self.compilation_groups[group].settings, base)

    def _values_that_would_wrap(self) -> Iterator[Diagnostic]:
        message = "this does not fit the 32 bits that Glow would cut it to"
        if not -INT32_MAX - 1 <= self.settings.apl_num_parallel_chunks <= INT32_MAX:
            yield error("bad-value", message, ("settings", "apl_num_parallel_chunks"))
        groups: dict[KeyPath, CompilationGroupSettings] = {
            ("default_compilation_group_settings",): self.default_compilation_group_settings
        }
        for index, group in enumerate(self.compilation_groups):
            groups["compilation_groups", index, "settings"] = group.settings
        for path, settings in groups.items():
            if settings.num_devices_to_use > UINT32_MAX:
                yield error("bad-value", message, (*path, "num_devices_to_use"))


def _applied(group: CompilationGroupSettings, loader: LoaderSettings) -> LoaderSettings:
    return dataclasses.replace(
        loader,
        saturateHost=True,
        saturateKDevices=group.num_devices_to_use
        if group.num_devices_to_use > 0
        else loader.saturateKDevices,
        replicationCount=group.replication_count,
        backendSpecificOpts=group.backend_specific_opts,
        convertToFP16=group.convert_to_fp16,
        clipFP16=group.clip_fp16,
        convertFusedToFP16=group.convert_fused_to_fp16,
    )
