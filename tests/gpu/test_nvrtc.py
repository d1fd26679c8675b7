"""NVIDIA's own compiler accepts every kernel, and makes what we expect of it. Needs no GPU."""

import re
from itertools import product

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from cylos._declarations.formula import formulas
from cylos.gpu._source import OPTIONS
from tests.support.gpu_kernels import every_kernel


def name_of(kernel):
    """Such as nll<float> or elementwise<float, PLAIN>hinge."""
    return kernel.call.partition("(")[0] + (kernel.formula.name if kernel.formula else "")


KERNELS = {name_of(kernel): kernel for kernel in every_kernel()}
FAST_PATHS = re.compile("combine_reals|_rows<|softmax_backward|multi_margin|elementwise<(?!.*>one)")
# Where registers are scarcest, for each driver and variant.
TIGHTEST = re.compile(
    r"elementwise<(__nv_bfloat16, PLAIN>logistic|__half, WEIGHTED>pos_weighted|double, GENERAL>gau)"
    r"|whole_rows<(__nv_bfloat16, (IDS|SOFTMAX)|float, (LOG_|ADJUSTED)|double, LEARNED)"
    r"|split_rows<float, IDS|(?!elementwise)\w+(<float(, true)?>)?$"
)
ON_OTHER_GPUS = {
    75: "whole_rows<__nv_bfloat16, IDS>",
    80: "multilabel_margin<float>",
    100: "elementwise<__nv_bfloat16, PLAIN>logistic",
}


def lightest_of(formula):
    names = (f"elementwise<float, {variant}>{formula.name}" for variant in ("PLAIN", "WEIGHTED"))
    return next(name for name in names if name in KERNELS)


def output_of(program, kind):
    _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
    text = b" " * size
    getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
    return text.decode()


def compile_for(architecture, kernel):
    """Return the assembler's report and the PTX, with the options that CuPy adds to ours."""
    options = [*OPTIONS, "-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v"]
    options += [f"-I{find_nvidia_header_directory('cudart')}", f"-arch=sm_{architecture}"]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    report = output_of(program, "ProgramLog")
    assert not failed, report
    ptx = output_of(program, "PTX")
    nvrtc.nvrtcDestroyProgram(program)
    return report, ptx


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("every_kernel"):
        cases = [*product([90], KERNELS), *product(ON_OTHER_GPUS, ON_OTHER_GPUS.values())]
    else:
        sample = [*filter(TIGHTEST.match, KERNELS), *map(lightest_of, formulas())]
        cases = [*product([90], sample), *ON_OTHER_GPUS.items()]
    metafunc.parametrize(("architecture", "name"), cases)


def test_no_spills_and_wide_accesses(architecture, name):
    report, ptx = compile_for(architecture, KERNELS[name])
    assert "warning" not in report, report
    # A stack frame would mean an array, or the whole Job, copied to local memory.
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
    if FAST_PATHS.search(name):
        for access in "ld", "st":
            assert re.search(rf"\b{access}(\.global)?\.(v4\.[bfu]32|v2\.[bfu]64)", ptx), access
