"""The two build steps that pyproject.toml cannot express."""

import shutil
from pathlib import Path

from setuptools import setup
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


setup(cmdclass={"build_py": BuildWithBundledFiles})
