"""Drives the CMake build. Metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError


class CMakeBuild(build_ext):
    """Builds all the extensions in one CMake run, and keeps those that it made."""

    def build_extensions(self) -> None:
        destination = Path(self.get_ext_fullpath(self.extensions[0].name)).parent.resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "DVDP_CUDA": os.environ.get("DVDP_CUDA", "ON"),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        configure = ["cmake", "--fresh", "-S", ".", "-B", self.build_temp, "-G", "Ninja", *defines]
        for command in (configure, ["cmake", "--build", self.build_temp]):
            if subprocess.run(command).returncode != 0:
                raise PlatformError("the build failed. If nvcc is at fault, set DVDP_CUDA=OFF")


setup(
    packages=find_packages(".", include=["dvdp_kernels*"]) + find_packages("python", ["examples*"]),
    package_dir={"dvdp": "python/dvdp", "dvdp_kernels": "dvdp_kernels"},
    ext_modules=[
        Extension("dvdp_kernels._cpu", []),
        Extension("dvdp_kernels._band_cuda", [], optional=True),
        Extension("dvdp_kernels._fused_conv_cuda", [], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
