"""Deliberate faults, in whichever process imports a module."""

SITE = """
import sys
from importlib.machinery import PathFinder

PATCHES = {patches!r}

class Saboteur:
    def find_spec(self, name, path, target=None):
        if name in PATCHES:
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            def load_and_patch(module):
                load(module)
                exec(PATCHES[name], dict(module=module))
            spec.loader.exec_module = load_and_patch
            return spec

sys.meta_path.insert(0, Saboteur())
"""


def plant(folder, patches):
    """With `folder` on PYTHONPATH, each patch is run on its `module` as soon as that is imported."""
    (folder / "sitecustomize.py").write_text(SITE.format(patches=patches))
