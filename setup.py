"""The two build steps that pyproject.toml cannot express: the bundled files and the optional C kernel."""

import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithBundledFiles(build_py):
    """Ship zoo/ and datasets/ inside the package, while the repository keeps its one copy at the top."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        bundled = Path(self.build_lib, "outlen", "_bundled")
        shutil.rmtree(bundled, ignore_errors=True)
        for folder in ("zoo", "datasets"):
            shutil.copytree(folder, bundled / folder, ignore=shutil.ignore_patterns(".*"))


KERNEL = Extension(
    "outlen.features._kernel",
    sources=["src/outlen/features/_kernel.c"],
    include_dirs=["features"],
    depends=["features/outlen_lexical19.h"],
    optional=True,  # without a compiler, outlen.features uses its Python version
)

setup(cmdclass={"build_py": BuildWithBundledFiles}, ext_modules=[KERNEL])
