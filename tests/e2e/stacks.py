"""Python environments of tiny but real shared libraries, so that the real loader can confirm each verdict."""

import struct
import subprocess
import sysconfig

from harness import alarms, message
from machines import give_gpus

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
NEW_ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
OLD_ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationESs"


def library(path, *, defines=(), needs=(), weak=(), links=(), runpath=None, rpath=None, code="", flags=()):
    """`defines`, `needs` and `weak` are symbols, and `links` the libraries to depend on."""
    source = [code, "void exported(void) {}"]
    source += [f'void d{n}(void) __asm__("{name}"); void d{n}(void) {{}}' for n, name in enumerate(defines)]
    for n, name in enumerate([*needs, *weak]):
        source += [f'{"__attribute__((weak))" * (name in weak)} void u{n}(void) __asm__("{name}"); void *p{n} = u{n};']
    soname = path.name if ".so." not in path.name else f"{path.name.split('.so.')[0]}.so.{path.name.split('.')[2]}"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, f"-Wl,-soname,{soname},--no-as-needed"]
    if runpath or rpath:
        command += [f"-Wl,--{'enable' if runpath else 'disable'}-new-dtags,-rpath,{runpath or rpath}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([*command, *links, *flags], input="\n".join(source), text=True, check=True)
    if soname != path.name:
        (path.parent / soname).symlink_to(path.name)
    return path


def section(name, content):
    """C for a section with these bytes."""
    return f'__attribute__((section("{name}"), used, aligned(8))) const char s[] = {{{",".join(map(str, content))}}};'


def fatbin(*containers):
    """Each container is a list such as ["sm_80", "sm_90a", "compute_90/8.7"]."""
    content = b""
    for container in containers:
        body = b""
        for entry in container:
            kind, _, rest = entry.partition("_")
            architecture, _, isa = rest.partition("/")
            major, minor = map(int, (isa or "1.7").split("."))
            fields = [1 if kind == "compute" else 2, 0, 64, 8, 0, minor, major, int(architecture.rstrip("a")), 0]
            body += struct.pack("<HHIQQHHIQQ24x", *fields, 0x100000 * architecture.endswith("a"))
        content += struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body
    return section(".nv_fatbin", content)


CUDNN_FRONT = """
#include <dlfcn.h>
unsigned long cudnnGetVersion(void) {
  void *graph = dlopen("libcudnn_graph.so.FULL", RTLD_NOW);
  if (!graph) graph = dlopen("libcudnn_graph.so.9", RTLD_NOW);
  return ((unsigned long (*)(void))dlsym(graph, "cudnnGetVersion"))();
}
"""


def cudnn(directory, version, *, parts=("graph", "ops"), front=True, versioned=False):
    major, minor, patch = map(int, version.split("."))
    number = major * (10000 if major > 8 else 1000) + minor * 100 + patch
    answer = f"unsigned long cudnnGetVersion(void) {{ return {number}; }}"
    ending = version if versioned else major
    for part in parts if major > 8 else ():
        library(directory / f"libcudnn_{part}.so.{ending}", code=answer, runpath="$ORIGIN")
    if front:
        code = CUDNN_FRONT.replace("FULL", version) if major > 8 else answer
        # As a real one does, it names the parts that it opens.
        code += 'const char *other = "libcudnn_ops.so";' * (major > 8)
        library(directory / f"libcudnn.so.{ending}", code=code, runpath="$ORIGIN")
    return directory / f"libcudnn.so.{major}"


class Stack:
    """A node with a stand-in GPU, and a torch that holds only what a test gives it, so no finding is overruled."""

    def __init__(self, box):
        self.box = box
        self.packages = give_gpus(box, 1, torch_works=False)
        self.lib = self.packages / "torch" / "lib"

    def torch(self, *, exports=(NEW_ERROR,), requires=(), **cuda_library):
        self.distribution("torch", "2.11.0", requires=requires)
        self.c10 = library(self.lib / "libc10.so", defines=exports)
        cuda_library["links"] = [self.c10, *cuda_library.get("links", [])]
        tag = "rpath" if "rpath" in cuda_library else "runpath"
        cuda_library[tag] = f"$ORIGIN:{cuda_library.get(tag, '$ORIGIN')}"
        library(self.lib / "libtorch_cuda.so", **cuda_library)
        return self

    def jax(self, cuda):
        self.box.write(self.packages / "jax/__init__.py", "")
        library(self.packages / f"nvidia/cuda_nvrtc/lib/libnvrtc.so.{cuda}")
        library(
            self.packages / f"jax_plugins/xla_cuda{cuda}/xla_cuda_plugin.so", runpath="$ORIGIN/../../nvidia/nccl/lib"
        )
        return self

    def distribution(self, name, version, *files, requires=()):
        directory = self.packages / f"{name}-{version}.dist-info"
        directory.mkdir()
        fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {entry}" for entry in requires)]
        (directory / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, "", "Version: none"]))
        (directory / "RECORD").write_text("".join(f"{file.relative_to(self.packages)},,\n" for file in files))

    def first_on_path(self, directory):
        self.box.env["LD_LIBRARY_PATH"] = f"{directory}:{self.box.env['LD_LIBRARY_PATH']}"

    def check(self, *flags, **options):
        return self.box.run("doctor", "--json", *flags, **options).json

    def loading(self, *paths, then=""):
        """A script that loads torch's libraries and then these, the last as `last`."""
        lines = [
            f"last = ctypes.CDLL('{path}', ctypes.RTLD_GLOBAL)" for path in (self.lib / "libtorch_cuda.so", *paths)
        ]
        return self.box.write("load.py", "\n".join(["import ctypes", *lines, then]))

    def really_loads(self, *paths):
        return self.box.spawn([self.box.env["PYTHON_EXEC"], self.loading(*paths)]).process.wait() == 0


def expect(report, *names):
    assert alarms(report) == [f"cuda_compat.{name}" for name in names], report["findings"]
    return message(report, f"cuda_compat.{names[0]}") if names else ""


def with_cache(box, host, *directories):
    conf = box.write(f"ld.so.conf.{host.holder.pid}", "\n".join(map(str, directories)))
    host.sh(f"ldconfig -i -X -f {conf} -C {conf}.cache; mount --bind {conf}.cache /etc/ld.so.cache")
    return host
