"""`backend_options` against the settings class that a plug-in has for them."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, under
from compilespec.spec.plug_ins import options_class, typed_options
from compilespec.spec.scopes import Spec, options_to_check


def of_their_class(spec: Spec) -> Iterator[Diagnostic]:
    if cls := options_class(spec.backend):
        for path, options in options_to_check(spec).items():
            yield from (under(path, each) for each in typed_options(cls, options, rules=True)[1])
