"""The static checks of the framework, its libraries and its extensions. Each fault has a healthy twin."""

import shutil
import subprocess

import pytest

from harness import DUMP_ENV, alarms, details, finding_ids, message, on_standins
from stacks import NEW_ERROR, OLD_ERROR, SUFFIX, Stack, cudnn, expect, fatbin, library, with_cache

pytestmark = on_standins

COW = "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"
WEAK = "_ZTHN3c104impl26raw_local_dispatch_key_setE"
PRINT_CUDNN = "print(last.cudnnGetVersion())"


@pytest.fixture
def stack(box):
    return Stack(box)


@pytest.mark.parametrize(("torch_abi", "own_abi"), [(1, 0), (0, 1), (1, 1), (0, 0)])
def test_an_extension_built_for_the_other_string_abi(stack, torch_abi, own_abi):
    def compile_for(abi, path, body, *links):
        source = f"#include <string>\nnamespace c10 {{ void fail(const std::string&); }}\n{body}"
        command = ["g++", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-xc++", "-", "-o", path, *links]
        subprocess.run([*command, f"-Wl,-soname,{path.name}"], input=source, text=True, check=True)
        return path

    compile_for(torch_abi, stack.torch().c10, "void c10::fail(const std::string&) {}")
    module = compile_for(own_abi, stack.packages / f"flash_attn_2_cuda{SUFFIX}", 'void f() { c10::fail(""); }')
    stack.distribution("flash_attn", "2.7.4.post1", module)
    report = stack.check()
    assert details(report, "cuda_compat")["extensions"] == {"flash-attn": "2.7.4.post1"}
    assert stack.really_loads(stack.c10, module) == (torch_abi == own_abi) == (alarms(report) == [])
    if torch_abi != own_abi:
        said, names = expect(report, "extension_abi"), ["pre-cxx11", "cxx11"]
        assert "flash-attn 2.7.4.post1 will not load" in said
        assert "c10::fail(std::" in said
        assert f"with the {names[own_abi]} string ABI, and torch 2.11.0+cu130 has the {names[torch_abi]} one" in said
        assert f"_GLIBCXX_USE_CXX11_ABI={torch_abi}" in report["findings"][0]["fix"]
        stack.check("--strict", status=69)


@pytest.mark.parametrize(
    ("needs", "findings"),
    [
        ([OLD_ERROR, "nvte_gemm"], ["extension_abi"]),
        ([NEW_ERROR, "nvte_gone"], ["extension_library"]),
        ([NEW_ERROR, "nvte_gemm"], []),
    ],
)
def test_transformer_engines_module_is_held_against_torch_and_its_own_core(stack, needs, findings):
    stack.torch()
    directory = stack.packages / "transformer_engine" / "wheel_lib"
    core = library(directory / "libtransformer_engine.so", defines=["nvte_gemm"])
    module = library(
        directory / f"transformer_engine_torch{SUFFIX}", needs=[*needs, "PyModule_Create2"], links=[stack.c10]
    )
    stack.distribution("transformer_engine_cu12", "2.1.0", core)
    stack.distribution("transformer_engine_torch", "2.1.0", module)
    assert ("transformer-engine-torch 2.1.0" in expect(stack.check(), *findings)) == bool(findings)
    assert stack.really_loads(core, module) == (not findings)


@pytest.mark.parametrize("style", ["gnu", "sysv"])
@pytest.mark.parametrize("dropped", [True, False])
def test_a_symbol_that_torch_dropped_is_not_blamed_on_the_abi_and_a_weak_one_is_no_fault(stack, dropped, style):
    flags = [f"-Wl,--hash-style={style}"]
    library(stack.torch().c10, defines=[NEW_ERROR, *[COW] * (not dropped)], flags=flags)
    module = library(
        stack.packages / "nixl_ep/deep/ep.so", needs=[NEW_ERROR, COW], weak=[WEAK], links=[stack.c10], flags=flags
    )
    stack.distribution("nixl", "1.0", module, requires=["torch (==2.10.0)"])
    said = expect(stack.check(), *["extension_torch_version"] * dropped)
    assert stack.really_loads(module) != dropped
    if dropped:
        assert "c10::impl::cow::materialize_cow_storage(c10::StorageImpl&)" in said
        assert said.endswith("another torch version than 2.11.0+cu130: it asks for torch 2.10.0")


def test_an_extension_for_another_cuda_is_named_and_optional_modules_are_not(box, stack):
    stack.torch()
    ffmpeg, cudart = (library(box.directory / "gone" / name) for name in ("libavcodec.so.58", "libcudart.so.11"))
    own = stack.packages / "media"
    files = [
        library(own / "libmedia_ffmpeg4.so", needs=[NEW_ERROR, "avcodec_open2"], links=[stack.c10, ffmpeg]),
        library(own / "_C.cpython-27-x86_64-linux-gnu.so", needs=[OLD_ERROR], links=[stack.c10]),
        library(own / "ops_torch24.so", needs=[OLD_ERROR], links=[stack.c10]),
        library(own / "ops_torch211.so", needs=[NEW_ERROR], links=[stack.c10]),
    ]
    stack.distribution("media", "1", *files)
    expect(stack.check())
    stack.distribution("apex", "0.1", library(stack.packages / f"amp_C{SUFFIX}", links=[stack.c10, cudart]))
    assert "apex 0.1 will not load" in expect(stack.check(), "extension_library")


@pytest.mark.parametrize("place", ["PYTHONPATH", "user site", "editable", "no RECORD", "egg-info"])
def test_extensions_are_found_wherever_python_would_import_them(box, stack, place):
    stack.torch()
    root = {"PYTHONPATH": box.directory / "src", "editable": box.directory / "project"}.get(place, stack.packages)
    if place == "PYTHONPATH":
        box.env["PYTHONPATH"] = root
    if place == "user site":
        root = box.directory / ".local" / stack.packages.relative_to(box.directory / "cuda-env")
        config = box.directory / "cuda-env/pyvenv.cfg"
        config.write_text(config.read_text().replace("packages = false", "packages = true"))
    if place == "editable":
        stack.distribution("grouped_gemm", "0.3")
        origin = f'{{"url": "file://{root}", "dir_info": {{"editable": true}}}}'
        (stack.packages / "grouped_gemm-0.3.dist-info/direct_url.json").write_text(origin)
    if place == "egg-info":
        box.write(root / "grouped_gemm.egg-info/PKG-INFO", "\ufeffname: Grouped_GEMM\r\nVERSION: 0.3\r\n")
    library(root / "grouped_gemm" / f"backend{SUFFIX}", needs=[OLD_ERROR])
    box.write(root / "grouped_gemm/__init__.py", "")
    assert "grouped-gemm " in message(stack.check(), "cuda_compat.extension_abi")


def test_a_broken_copy_behind_a_good_one_is_never_imported(box, stack):
    stack.torch().distribution("ext", "1", library(stack.packages / "ext/_C.so", needs=[OLD_ERROR]))
    library(box.write("src/ext/__init__.py", "").parent / "_C.so", needs=[NEW_ERROR])
    expect(stack.check(env={"PYTHONPATH": box.directory / "src"}))


@pytest.mark.parametrize("victim", ["ext/_C.so", "torch/lib/libc10.so", "ext-1.dist-info/METADATA"])
def test_a_truncated_file_is_skipped_with_a_note(stack, victim):
    stack.torch().distribution("ext", "1", library(stack.packages / "ext/_C.so", needs=[NEW_ERROR], links=[stack.c10]))
    path = stack.packages / victim
    whole = path.read_bytes()
    for content in (whole[: min(len(whole) // 3, 4200)], whole[:20], b"", bytes(range(256))):
        path.write_bytes(content)
        assert victim in message(stack.check("--strict"), "cuda_compat.file_unreadable")


CALL = "idtype = core.get_int_dtype(bitwidth=8)"


@pytest.mark.parametrize(
    ("packages", "source", "rule"),
    [
        ({"transformer_engine": "2.8.0", "triton": "3.5.0"}, CALL, "te_triton"),
        ({"transformer_engine": "2.9.0+70f5366", "pytorch_triton": "3.5.1+git8"}, CALL, "te_triton"),
        ({"transformer_engine": "2.5.0", "triton": "3.5.0"}, CALL, None),
        ({"transformer_engine": "2.10.0", "triton": "3.5.0"}, CALL, None),
        ({"transformer_engine": "2.8.0", "triton": "3.4.0"}, CALL, None),
        ({"transformer_engine": "2.8.0", "triton": "3.5.0"}, "f = triton.constexpr_function(core.get_int_dtype)", None),
        ({"transformer_engine": "2.9.0", "flash_attn": "2.8.3"}, "", "te_flash_attn"),
        ({"transformer_engine": "2.10.0", "flash_attn": "2.0.9"}, "", "te_flash_attn"),
        ({"transformer_engine": "2.10.0", "flash_attn": "2.8.3"}, "", None),
        ({"transformer_engine": "2.9.0", "transformer_engine_cu12": "2.8.0"}, "", "te_parts"),
        (
            {"transformer_engine": "2.9.0", "transformer_engine_cu12": "2.9", "transformer_engine_torch": "2.9.0"},
            "",
            None,
        ),
    ],
)
def test_known_bad_combinations(box, stack, packages, source, rule):
    for name, version in packages.items():
        stack.distribution(name, version)
    box.write(stack.packages / "transformer_engine/pytorch/triton/permutation.py", source)
    said = expect(stack.check(), *[f"incompatible.{rule}"] * bool(rule))
    assert all(version in said for version in packages.values()) == bool(rule)


def test_a_site_adds_a_rule_and_a_bad_one_is_refused_with_its_place(box, stack):
    stack.distribution("Deep.Speed", "0.15.1")
    rule = '[[rule]]\nname = "ours"\nseverity = "error"\nmessage = "it hangs here"\npackages = {{ deep_speed = "{}" }}'
    box.write("site/incompatibilities/ours.toml", rule.format("==0.15.*"))
    assert expect(stack.check("--site-dir=site", status=69), "incompatible.ours") == "deep-speed 0.15.1: it hangs here"
    stack.check("--site-dir=site", "--ignore=cuda_compat.incompatible.ours")
    box.write("site/incompatibilities/ours.toml", rule.format("newer than 2"))
    assert "ours.toml:5:12: 'packages' has 'newer than 2'" in box.run("doctor", "--site-dir=site", status=2).err


def with_cudnn(stack, version, tag="runpath", **options):
    own = cudnn(stack.packages / "nvidia/cudnn/lib", version, **options)
    library(stack.packages / "nvidia/cuda_nvrtc/lib/libnvrtc.so.13")
    stack.torch(links=[own], **{tag: "$ORIGIN/../../nvidia/cudnn/lib"})
    return own


@pytest.mark.parametrize(
    ("tag", "other", "loaded", "repaired"),
    [("runpath", "8.0.3", 8302, True), ("rpath", "8.0.3", 8302, False), ("runpath", "8.9.0", 8900, False)],
)
def test_an_older_cudnn_on_the_library_path(box, stack, tag, other, loaded, repaired):
    own = with_cudnn(stack, "8.3.2", tag)
    stack.first_on_path(cudnn(box.directory / "cluster", other).parent)
    job = box.run("--strict", stack.loading(then=PRINT_CUDNN))
    assert (job.out, "repaired the workers' library path" in job.err) == (f"{loaded}\n", repaired)
    if repaired:
        report = stack.check("--no-repair", status=69)
        said = expect(report, "cudnn_too_old")
        assert f"built for cuDNN 8.3.2, and would load {box.directory}/cluster/libcudnn.so.8 (8.0.3" in said
        assert str(own) in said
        assert report["findings"][0]["fix"] == f"take {box.directory}/cluster off LD_LIBRARY_PATH"


@pytest.mark.parametrize(("versioned", "other"), [(False, "9.14.0"), (False, "9.8.0"), (True, "9.14.0")])
def test_a_foreign_cudnn_sub_library_wins_only_over_a_bare_name(box, stack, versioned, other):
    with_cudnn(stack, "9.10.2", "rpath", versioned=versioned)
    stack.first_on_path(cudnn(box.directory / "other", other, parts=["graph"], front=False).parent)
    script = stack.loading(then=PRINT_CUDNN)
    assert (box.spawn([box.env["PYTHON_EXEC"], script]).ends_with(0).out == "91002\n") == versioned
    assert box.run("--strict", script).out == "91002\n"
    report = stack.check("--no-repair", status=0 if versioned else 69)
    findings = [] if versioned else ["cudnn_mixed" if other == "9.14.0" else "cudnn_too_old"]
    assert (f"other/libcudnn_graph.so.9 ({other}, from the entry" in expect(report, *findings)) != versioned


def test_a_sub_library_that_the_wheel_lacks_is_a_fault_only_when_the_cache_has_another(box, lab, stack):
    with_cudnn(stack, "9.20.0")
    expect(stack.check(on=with_cache(box, lab.host("a"))))
    system = cudnn(box.directory / "system", "9.23.0", parts=["engines_tensor_ir"], front=False, versioned=True).parent
    host = with_cache(box, lab.host("b"), system)
    said = expect(stack.check(on=host, status=69), "cudnn_mixed")
    assert "system/libcudnn_engines_tensor_ir.so.9 (9.23.0, from the loader's cache)" in said


def test_the_wheels_metadata_says_which_cudnn_torch_wants(stack):
    own = cudnn(stack.packages / "nvidia/cudnn/lib", "9.1.0")
    library(stack.packages / "nvidia/cu13/lib/libnvrtc.so.13")
    stack.torch(links=[own], rpath=own.parent, requires=['nvidia-cudnn-cu13==9.19.0.56; platform_system == "Linux"'])
    report = stack.check(status=69)
    expect(report, "cudnn_too_old")
    assert report["findings"][0]["fix"] == "install cuDNN 9.19.0"
    expect(stack.check(env={"PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK": 1}))


def test_cudnn_without_nvrtc(box, stack):
    box.write(stack.packages / "torch/version.py", "__version__ = '2.4.0'\ncuda = '12.1'")
    with_cudnn(stack, "9.1.0")
    if "libnvrtc.so.12" in subprocess.check_output(["/sbin/ldconfig", "-p"], text=True):
        pytest.skip("this machine has that NVRTC")
    assert "libnvrtc.so.12" in expect(stack.check(), "nvrtc_missing")
    library(stack.packages / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    expect(stack.check())


@pytest.mark.parametrize(
    ("name", "symbol"),
    [("libnvJitLink.so.12", "__nvJitLinkAddData_12_1"), ("libnccl.so.2", "ncclCommResume"), ("libany.so.1", "any")],
)
def test_any_shadowing_library_that_lacks_a_symbol_is_repaired_and_its_neighbours_stay(box, stack, name, symbol):
    wheel, other = stack.packages / "nvidia/cu13/lib", box.directory / "toolkit"
    marker = 'const char *origin(void) {{ return "{}"; }}'
    own = [library(wheel / name, defines=[symbol]), library(wheel / "libkept.so.1", code=marker.format("wheel"))]
    library(other / name), library(other / "libkept.so.1", code=marker.format("toolkit"))
    stack.torch(links=own, needs=[symbol], runpath=wheel).first_on_path(other)
    assert not stack.really_loads()
    script = stack.loading(then="last.origin.restype = ctypes.c_char_p; print(last.origin())")
    assert box.run("--strict", script).out == "b'toolkit'\n"
    assert symbol in message(stack.check("--no-repair", status=69), "cuda_compat.library_mismatch")


def test_a_missing_symbol_version_and_a_missing_library_are_named(box, stack):
    def runtime(*versions):
        script = box.write("versions.map", "".join(f"{v} {{ global: f{n}; }};" for n, v in enumerate(versions)))
        path = stack.packages / "env/libcxx.so.6"
        return library(path, defines=["f0", "f1"], flags=[f"-Wl,--version-script={script}"])

    stack.torch(links=[runtime("CXXABI_1.3.9", "CXXABI_1.3.15")], needs=["f1"], runpath=stack.packages / "env")
    assert stack.really_loads()
    expect(stack.check())
    path = runtime("CXXABI_1.3.9")
    assert not stack.really_loads()
    assert f"needs version CXXABI_1.3.15 of {path}" in expect(stack.check(status=69), "library_mismatch")
    path.unlink()
    assert "libtorch_cuda.so needs libcxx.so.6" in expect(stack.check(status=69), "library_missing")
    # Without a GPU, as in an image build, it takes --strict to fail.
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": None}
    expect(stack.check(env=no_gpu), "library_missing")
    stack.check("--strict", env=no_gpu, status=69)


def test_cublas_from_two_installs(box, stack):
    wheel = stack.packages / "nvidia/cublas/lib"
    light = library(wheel / "libcublasLt.so.12")
    stack.torch(links=[library(wheel / "libcublas.so.12", links=[light], runpath="$ORIGIN")], rpath=wheel)
    expect(stack.check())
    stack.first_on_path(library(box.directory / "toolkit/libcublasLt.so.12.0.1").parent)
    assert "toolkit/libcublasLt.so.12" in expect(stack.check(), "libraries_mixed")


@pytest.mark.parametrize(("version", "warned"), [("9.14.0", True), ("9.10.2", False)])
def test_transformer_engines_second_cudnn(box, stack, version, warned):
    with_cudnn(stack, "9.10.2")
    stack.distribution("transformer_engine", "2.9.0")
    cudnn(box.directory / "home/lib", version, versioned=True)
    expect(stack.check(env={"CUDNN_PATH": box.directory / "home"}), *["libraries_mixed"] * warned)


OLD_CODE = ["sm_50", "sm_70", "sm_80", "sm_86", "sm_90"]


@pytest.mark.parametrize(
    ("containers", "gpu", "finding"),
    [
        ([OLD_CODE] * 3, 120, "no_gpu_code"),
        ([OLD_CODE, OLD_CODE, ["sm_120"]], 120, "no_gpu_code"),
        ([["sm_90a", "compute_90a/8.4"]], 100, "no_gpu_code"),
        ([["sm_86"]], 80, "no_gpu_code"),
        ([OLD_CODE, OLD_CODE, ["sm_90a"]], 89, None),
        ([[*OLD_CODE, "compute_90/8.4"]], 120, None),
        ([["sm_80", "compute_80/9.2"]], 90, "ptx_too_new"),
        ([["sm_90", "compute_80/9.2"]], 90, None),
        ([["compute_80/9.0"]], 90, None),
    ],
)
def test_torch_must_have_code_that_this_gpu_and_driver_can_run(stack, containers, gpu, finding):
    stack.torch(code=fatbin(*containers))
    said = expect(
        stack.check(env={"STANDIN_ARCHITECTURE": gpu}, status=69 if finding else 0), *[finding] * bool(finding)
    )
    assert (f"is sm_{gpu}" in said and containers[0][0] in said and "libtorch_cuda.so" in said) == bool(finding)


@pytest.mark.parametrize(("gpu", "warned"), [(120, True), (80, False)])
def test_an_extension_without_code_for_this_gpu_is_only_a_warning(stack, gpu, warned):
    stack.torch()
    modules = [
        library(stack.packages / f"fa/{name}.so", needs=[NEW_ERROR], code=fatbin([name]))
        for name in ("sm_80", "sm_90a")
    ]
    stack.distribution("fa", "3", *modules)
    expect(stack.check(env={"STANDIN_ARCHITECTURE": gpu}), *["no_gpu_code"] * warned)


@pytest.mark.parametrize(
    ("difference", "finding", "words"),
    [
        ({}, None, ""),
        (
            {"STANDIN_CUDA_VERSION": 13010},
            "driver_differs",
            "has driver for CUDA 13.1, and n0, n2 have driver for CUDA 13.0",
        ),
        ({"STANDIN_NCCL_VERSION": 22707}, "nccl_differs", "has NCCL 2.27.7, and n0, n2 have NCCL 2.28.9"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "gpu_not_everywhere", "has no GPU"),
        ({"PYTHONPATH": "newer"}, "software_differs", "has torch 2.12.0, and n0, n2 have torch 2.11.0+cu130"),
        ({"PYTHONPATH": "extra"}, "software_differs", "has ext, and n0, n2 have no ext"),
    ],
)
def test_the_node_that_differs_is_named(box, lab, stack, difference, finding, words):
    shutil.copytree(stack.packages / "torch", box.directory / "newer/torch")
    box.write("newer/torch/version.py", "__version__ = '2.12.0'\ncuda = '13.0'")
    library(box.write("extra/ext/__init__.py", "").parent / "_C.so", needs=[NEW_ERROR])
    if difference.get("PYTHONPATH") == "extra":
        stack.torch()
    flags = ["doctor", "--json", "--nodes=3", "--rdzv-endpoint=10.1.0.1:29400"]
    nodes = [
        box.start(*flags, on=host, env=difference if n == 1 else {})
        for n, host in enumerate(lab.hosts("n0", "n1", "n2"))
    ]
    for node in nodes:
        report = node.ends_with(69 if finding == "nccl_differs" else 0).json
        assert words in expect(report, *[finding] * bool(finding))
        assert [f["node"] for f in report["findings"] if f["id"].startswith("cuda_compat.")] == ["n1"] * bool(finding)


NEW, OLD = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"


@pytest.mark.parametrize(
    ("version", "given", "expected", "warned"),
    [
        ("2.11.0", {}, {NEW: "1"}, False),
        ("2.1.2", {}, {OLD: "1"}, False),
        ("2.2.0a0+81ea7a4", {OLD: "1"}, {NEW: "1", OLD: "1"}, False),
        ("2.11.0", {NEW: "3"}, {NEW: "3"}, False),
        ("2.11.0", {OLD: "0"}, {NEW: "1", OLD: "0"}, True),
        ("2.1.2", {NEW: "0", OLD: "1"}, {NEW: "0", OLD: "1"}, True),
    ],
)
def test_async_error_handling_is_on_under_the_name_that_this_torch_reads(box, stack, version, given, expected, warned):
    box.write(stack.packages / "torch/version.py", f"__version__ = '{version}'\ncuda = '12.1'")
    job = box.run(box.write("w.py", DUMP_ENV), env=given)
    assert {name: value for name, value in box.worker_env(0).items() if name in (NEW, OLD)} == expected
    assert ("cuda_compat.async_error_conflict" in job.err) == warned


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("No valid engine configs for Matmul_MUL_", "cannot load libnvrtc"),
        (
            f"/x/flash.so: undefined symbol: {OLD_ERROR}",
            "c10::Error::Error(c10::SourceLocation, std::string): it was built with the pre-cxx11",
        ),
        (f"/x/ep.so: undefined symbol: {COW}", "built for another torch version than 2.11.0"),
        (
            "libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version libnvJitLink.so.12",
            "_12_1, and was loaded",
        ),
        ("CUDA error: no kernel image is available for execution on the device", "CUDA error 209"),
        ("the provided PTX was compiled with an unsupported toolchain.", "CUDA error 222"),
        (
            "Error 803: system has unsupported display driver / cuda driver combination",
            "does not match the running driver",
        ),
        ("loss is nan", None),
    ],
)
def test_a_known_message_from_a_worker_adds_its_likely_cause(box, stack, said, cause):
    stack.torch()
    box.run("--report=report.json", box.write("w.py", f"raise RuntimeError({said!r})"), status=1)
    causes = [f["message"] for f in box.read_json("report.json")["findings"] if f["id"] == "cuda_compat.likely_cause"]
    assert [cause in words for words in causes] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("torch", "extension", "words"),
    [
        ("", "", None),
        ("raise ImportError('no libfoo')", "", "import torch failed: ImportError: no libfoo"),
        ("", "import os; print('gpulaunch {'); os.abort()", "import ext failed: Python was killed by SIGABRT"),
    ],
)
def test_only_the_full_check_imports_the_stack(box, stack, torch, extension, words):
    stack.torch()
    box.write(stack.packages / "torch/__init__.py", f"open('imported', 'w')\n{torch}")
    library(box.write(stack.packages / "ext/__init__.py", extension).parent / "_C.so", needs=[NEW_ERROR])
    box.env["CUDA_VISIBLE_DEVICES"] = ""
    expect(stack.check())
    assert not box.exists("imported")
    report = stack.check("--check=full")
    assert (words or "") in expect(report, *["import_failed"] * bool(words))
    assert (details(report, "cuda_compat", "verify")["passed"] == ["import torch", "import ext"]) == (not words)
    assert "cuda_compat.exercise_skipped" not in finding_ids(report)
