"""torch's own samples of each operator, as models to launch and judge against eager torch."""

import dataclasses
import functools
import itertools
import warnings

import torch
from torch.utils import _pytree as pytree

import compilespec

DTYPES = {"float32": torch.float32, "int64": torch.int64}
SAMPLES = 6  # of each operator and type, spread over those that torch has
# Past the range of exp, and past the integers that float32 can hold.
LARGE = {torch.float32: 30.0, torch.int64: 20_000_003}
# Their results are left to the implementation: uninitialised memory, or which of equal values is chosen.
# Nothing can be computed with chalf's.
UNDEFINED = ("chalf", "empty", "new_empty", "resize", "as_strided")
TIED = ("topk", "sort", "argsort", "mode", "kthvalue")


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.name.startswith(UNDEFINED)}


class Sample(torch.nn.Module):
    """One call of an operator. Its tensors are inputs, and its other arguments are frozen."""

    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [each.detach().clone() for each in self.leaves if isinstance(each, torch.Tensor)]
        self.leaves = [self if isinstance(each, torch.Tensor) else each for each in self.leaves]

    def forward(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if each is self else each for each in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = self.op.op(*args, **kwargs)
        return list(results) if isinstance(results, tuple | list) else [results]


class Samples(torch.nn.ModuleList):
    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self, inputs, strict=True)]


@dataclasses.dataclass
class Verdict:
    operator: str
    dtype: str
    backend: str
    sample: int
    verdict: str  # right, left to torch, refused, refused when large, wrong or crashed
    detail: str = ""


def samples_of(name, dtype):
    """Those that eager torch runs, to dense tensors and the same ones each time."""
    op = operators()[name]
    if not op.supports_dtype(DTYPES[dtype], "cpu"):
        return []
    torch.manual_seed(0)
    given = list(itertools.islice(op.sample_inputs("cpu", DTYPES[dtype]), 400))
    spread = {round(index * (len(given) - 1) / (SAMPLES - 1)) for index in range(SAMPLES)} if given else ()
    made = (Sample(op, given[index]) for index in sorted(spread))
    return [
        each
        for each in made
        if each.tensors and _is_repeatable(each) and all(t.isfinite().all() for t in each.tensors)
    ]


def judge(name, dtype, backends):
    with warnings.catch_warnings(action="ignore"):
        samples = samples_of(name, dtype)
        program = _exported(samples) if samples else None
        if program is None:
            samples = [each for each in samples if _exported([each])]
            program = _exported(samples) if samples else None
        return [
            Verdict(name, dtype, backend, index, *found)
            for backend in (backends if program else ())
            for index, found in enumerate(_verdicts(samples, program, backend, DTYPES[dtype]))
        ]


def _exported(samples):
    try:
        return torch.export.export(Samples(samples), ([_copies(each.tensors) for each in samples],))
    except Exception:  # It is no model, so nothing of ours is asked.
        return None


def _verdicts(samples, program, backend, dtype):
    spec = compilespec.CompileSpec(backend=backend)
    batches = [[each.tensors for each in samples], [_enlarged(each, dtype) for each in samples]]
    results, refused = [], set()
    try:
        runner = compilespec.launch(spec, program)
        for batch in batches:
            results.append(runner([_copies(tensors) for tensors in batch]))
    except compilespec.SpecError as refusal:
        if len(samples) == 1 and not results:
            return [("refused", refusal.diagnostics[0].message[:300])]
        if not results:
            return [_verdicts([each], _exported([each]), backend, dtype)[0] for each in samples]
        results, refused = _one_large_at_a_time(runner, batches, results[0])
    plan = runner._verifier.dispatcher.jobs[0].plan
    nodes = plan.operators_in(name for name, why in plan.left_out.items() if why.code == "unsupported")
    left = {
        node.module.rpartition(".")[2]: f"{node.op}: {plan.left_out[node.name].message}" for node in nodes
    }
    found = []
    for index, sample in enumerate(samples):
        calls = zip(("", "large: "), batches, results, strict=True)
        faults = [
            label + fault
            for label, batch, got in calls
            if (fault := _fault(sample, batch[index], got[index]))
        ]
        if faults:
            ops = [node.target for node in plan.graph.operators if node.module == str(index)]
            found.append(("wrong", f"{faults[0]}; {' '.join(dict.fromkeys(ops))}; {_shown(sample)}"))
        elif index in refused:
            found.append(("refused when large", ""))
        else:
            found.append(("left to torch", left[str(index)]) if str(index) in left else ("right", ""))
    return found


def _one_large_at_a_time(runner, batches, usual_results):
    """A sample whose large inputs are refused keeps its usual ones, in `batches`."""
    usual, large = batches
    results, refused = list(usual_results), set()
    for index, tensors in enumerate(large):
        try:
            batch = [*usual[:index], tensors, *usual[index + 1 :]]
            results[index] = runner([_copies(each) for each in batch])[index]
        except compilespec.SpecError:
            large[index] = usual[index]
            refused.add(index)
    return [usual_results, results], refused


def _fault(sample, tensors, results):
    expected = sample(_copies(tensors))
    wide = _run(sample, [each.double() if each.dtype is torch.float32 else each.clone() for each in tensors])
    for index, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
        if wanted.is_floating_point() or wanted.is_complex():
            # Where float32 itself is far from the truth, another order of operations may be as far.
            finite = wanted.isfinite()
            noise = (wanted - wide[index]).abs()[finite].nan_to_num(0).max() if wide and finite.any() else 0
            typical = wanted[finite].abs().median() if finite.any() else 0
            is_close = (found - wanted).abs() <= 1e-3 * wanted.abs() + 1e-4 * (1 + typical) + 20 * noise
            is_right = torch.where(finite & (wanted.abs() < 1e38), is_close, ~(found.abs() < 1e38))
            if wide:  # Eager torch may be the one that overflows.
                is_right |= torch.isclose(found.to(wide[index].dtype), wide[index], rtol=1e-3)
        else:
            is_right = (found == wanted) | (
                sample.op.name in TIED and (index > 0 or sample.op.name == "argsort")
            )
        if not is_right.all():
            return f"{found[~is_right][0].item():.9g}, not {wanted[~is_right][0].item():.9g}"
    return ""


def _enlarged(sample, dtype):
    """As many of its tensors as can be: one may be an index."""
    for count in range(len(sample.tensors), 0, -1):
        tensors = [
            t * LARGE[dtype] if t.dtype is dtype and n < count else t for n, t in enumerate(sample.tensors)
        ]
        # A count of repeats or of bins would take gigabytes.
        is_count = dtype is torch.int64 and any(word in sample.op.name for word in _COUNTING)
        if (
            not is_count
            and (results := _run(sample, _copies(tensors)))
            and _shapes(results) == _shapes(sample(_copies(sample.tensors)))
        ):
            return tensors
    return sample.tensors


_COUNTING = ("repeat_interleave", "bincount", "one_hot", "polynomial", "polygamma", "space", "zeta")


def _is_repeatable(sample):
    first, second = (_run(sample, _copies(sample.tensors)) for _ in range(2))
    tensors = (*sample.tensors, *(first or [None]))
    is_dense = all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in tensors)
    is_seeded = "wrapper_set_seed" in getattr(getattr(sample.op.op, "__code__", None), "co_names", ())
    return (
        is_dense
        and not is_seeded
        and all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(first, second, strict=True))
    )


def _run(sample, tensors):
    try:
        return sample(tensors)
    except Exception:
        return None


def _copies(tensors):
    return [each.clone() for each in tensors]


def _shapes(tensors):
    return [each.shape for each in tensors]


def _shown(sample):
    shapes = iter(f"T{list(each.shape)}" for each in sample.tensors)
    return str(
        pytree.tree_unflatten(
            [next(shapes) if each is sample else each for each in sample.leaves], sample.structure
        )
    )
