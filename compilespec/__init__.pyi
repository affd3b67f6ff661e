from . import glow as glow, testing as testing
from .accuracy.evaluation import Evaluation as Evaluation
from .api.embedding import native_options as native_options, plan as plan, select as select
from .api.in_place import compile as compile, record as record, report_of as report_of
from .api.running import (
    bench as bench,
    bisect as bisect,
    build as build,
    dump as dump,
    evaluate as evaluate,
    search as search,
    tune as tune,
)
from .api.settings import (
    add_arguments as add_arguments,
    compat as compat,
    from_dynamic as from_dynamic,
    load as load,
    save as save,
    to_dynamic as to_dynamic,
    to_glow as to_glow,
    upgrade as upgrade,
)
from .api.validating import validate as validate
from .core.compat import Change as Change
from .core.declare.dynamic import fingerprint as fingerprint
from .core.declare.fields import setting as setting
from .core.declare.types import RelativePath as RelativePath
from .core.diagnostics import (
    Diagnostic as Diagnostic,
    SpecError as SpecError,
    SpecWarning as SpecWarning,
    error as error,
    warning as warning,
)
from .core.effective import Difference as Difference, Effective as Effective, diff as diff, show as show
from .core.load.migrating.document import Document as Document
from .core.report import Report as Report
from .core.settings import Settings as Settings, json_schema as json_schema
from .core.tracking.tracker import Tracker as Tracker, track as track
from .launching import launch as launch
from .model.graph import Model as Model, Node as Node
from .model.plan import Plan as Plan
from .runtime.backends import register_backend as register_backend
from .runtime.backends.protocol import (
    Backend as Backend,
    Compiled as Compiled,
    Demand as Demand,
    Group as Group,
    NativeOptions as NativeOptions,
    Target as Target,
)
from .runtime.libraries import quietly as quietly
from .runtime.runner import Runner as Runner
from .runtime.verifier import Stats as Stats
from .spec.compile_spec import CompileSpec as CompileSpec
from .spec.glow_section import GlowSettings as GlowSettings
from .spec.sections import (
    Axis as Axis,
    Fusion as Fusion,
    GlowOverrides as GlowOverrides,
    Input as Input,
    Padding as Padding,
    Precision as Precision,
    PrecisionOverrides as PrecisionOverrides,
    Profile as Profile,
    Quantization as Quantization,
    QuantizationOverrides as QuantizationOverrides,
    Verify as Verify,
)
from .spec.selectors import Selector as Selector
from .tuning.bench import Measurement as Measurement
from .tuning.bisect import Bisection as Bisection
from .tuning.result import Tuning as Tuning
from .tuning.search import Search as Search

__version__: str
