"""Which installed package a file belongs to, wherever that package was put."""

import csv
import functools
import glob
import os
import sys
from typing import Optional

INSTALL_DIRS = ("site-packages", "dist-packages")
# No project of a user's can have these names, so they count even when they are run from a checkout.
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


def package_of(file: str) -> Optional[str]:
    """The name of the package's top folder, or of its only file. None for a file that no installed package has."""
    for name in _FRAMEWORKS:
        origin = getattr(sys.modules.get(name), "__file__", None)
        folder, base = os.path.split(str(origin))
        if base == "__init__.py" and file.startswith(folder + os.sep):
            return name
    parts = file.replace("\\", "/").split("/")
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in INSTALL_DIRS:
            return parts[index + 1]
    return None if file.startswith("<") else _package_on_the_path(os.path.abspath(file))


def _package_on_the_path(file: str) -> Optional[str]:
    """`pip install --target` may put packages beside the user's own files, so only its records tell them apart."""
    for entry in list(sys.path):
        folder = os.path.join(os.path.abspath(entry), "")
        if file.startswith(folder):
            top = file[len(folder) :].split(os.sep)[0]
            if top in _installed_in(folder):
                return top
    return None


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        try:
            with open(record, encoding="utf-8", newline="") as lines:
                names.update(row[0].split("/")[0] for row in csv.reader(lines) if row)
        except (OSError, ValueError, csv.Error):
            continue
    return frozenset(names)
