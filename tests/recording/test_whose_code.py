import collections
import dataclasses
import os
import subprocess
import sys
import types

import pytest

from tftrace._log.events import Location
from tftrace._render import text
from tftrace._state import places
from tftrace._state.places import Owner


def test_keras_is_known_by_where_it_was_loaded_from(tmp_path, monkeypatch):
    loaded = types.ModuleType("tf_keras")
    loaded.__file__ = str(tmp_path / "vendor" / "tf_keras" / "__init__.py")
    monkeypatch.setitem(sys.modules, "tf_keras", loaded)
    assert places.owner_of(str(tmp_path / "vendor" / "tf_keras" / "src" / "layer.py")) is Owner.KERAS
    assert places.owner_of(str(tmp_path / "examples" / "tf_keras" / "train.py")) is Owner.USER
    assert places.owner_of(str(tmp_path / "vendor" / "tf_keras_train.py")) is Owner.USER


def test_packages_installed_beside_the_program_are_told_from_it(tmp_path, monkeypatch):
    for name, file in [("gpflow", "gpflow/base.py"), ("numpy", "numpy/core.py"), ("six", "six.py")]:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "RECORD").write_text(f"{file},,\n")
    monkeypatch.syspath_prepend(tmp_path)
    expected = {
        "gpflow/base.py": Owner.LIBRARY,
        "numpy/core.py": Owner.PLUMBING,
        "six.py": Owner.PLUMBING,
        "train.py": Owner.USER,
        "tree/model.py": Owner.USER,
    }
    assert {file: places.owner_of(str(tmp_path / file)) for file in expected} == expected


@dataclasses.dataclass
class Pair:
    first: Location = dataclasses.field(default_factory=places.here)


def test_methods_that_dataclass_and_namedtuple_made_are_not_the_users_line():
    assert "Pair().first" in Pair().first.source
    made = collections.namedtuple("Point", "x").__new__.__code__
    caller = (__file__, 1, "step")
    assert places.user_spot([(made.co_filename, 1, made.co_name), caller]) == caller


def test_a_program_given_as_text_is_the_users():
    program = "from tftrace._state import places\nf = lambda: places.here()\nprint(f(), places.here())"
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(places.PACKAGE_DIR.rstrip(os.sep))}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert printed.split() == ["<string>:2", "<string>:3"]


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("/env/lib/python3.11/site-packages/gpflow/base.py", "gpflow/base.py"),
        ("/opt/vendor/keras/src/layers/layer.py", "keras/src/layers/layer.py"),
        ("C:\\env\\site-packages\\keras\\src\\layer.py", "keras\\src\\layer.py"),
        ("examples/keras/train.py", "examples/keras/train.py"),
    ],
)
def test_a_librarys_file_is_shown_from_the_package_on(file, shown):
    assert text.place(Location(file, 3)) == f"{shown}:3"
