"""NVIDIA's own compiler accepts every kernel, and makes what we expect of it. Needs no GPU."""

import re

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from cylos.gpu._source import OPTIONS
from tests.support.gpu_kernels import every_kernel

KERNELS = {kernel.call: kernel for kernel in every_kernel()}
FAST_PATHS = re.compile(
    "combine_reals|_rows<|softmax_backward|margin_of|elementwise<(?!.*return one)"
)
# Unless asked for all, most formulas are compiled only where registers are scarcest.
REPETITIVE = re.compile(
    "elementwise<(?!float, true|__nv_bfloat16, true|double, false|.*return (logistic|one))"
)
SAMPLE = [
    c for c in KERNELS if re.search(r"bfloat16, (IDS|true>.* logistic)|margin<float|add_p", c)
]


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
    every = metafunc.config.getoption("every_kernel")
    calls = [call for call in KERNELS if every or not REPETITIVE.match(call)]
    others = [(sm, call) for sm in (75, 80, 100) for call in SAMPLE]
    metafunc.parametrize(("architecture", "call"), [(90, call) for call in calls] + others)


def test_no_spills_and_wide_accesses(architecture, call):
    report, ptx = compile_for(architecture, KERNELS[call])
    assert "warning" not in report, report
    # A stack frame would mean an array, or the whole Job, copied to local memory.
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
    if FAST_PATHS.search(call):
        for access in "ld", "st":
            assert re.search(rf"\b{access}(\.global)?\.(v4\.[bfu]32|v2\.[bfu]64)", ptx), access
