"""A folder of vLLM's `--config` files, which changes as a mounted ConfigMap does."""

import itertools
import shutil

import yaml

from .processes import wait_for


class ConfigMap:
    def __init__(self, folder, **files):
        """A file is a dict of flags, or its text."""
        self.folder, self.files, self._versions = folder, {}, itertools.count()
        self.flag = f"--models={folder}"
        self.update(**files)

    def update(self, **changes):
        """None removes a file. The kubelet writes a new folder, and swaps the link to it."""
        self.files = {name: file for name, file in (self.files | changes).items() if file}
        new, link = self.folder / f"..{next(self._versions)}", self.folder / "..data"
        new.mkdir(parents=True)
        for name, file in self.files.items():
            text = file if isinstance(file, str) else yaml.safe_dump(file, sort_keys=False)
            (new / f"{name}.yaml").write_text(text)
        old = link.resolve() if link.exists() else None
        (self.folder / "..data_tmp").symlink_to(new.name)
        (self.folder / "..data_tmp").rename(link)
        for name in changes:
            path = self.folder / f"{name}.yaml"
            if name not in self.files:
                path.unlink()
            elif not path.is_symlink():
                path.symlink_to(f"..data/{path.name}")
        if old:
            shutil.rmtree(old)

    def apply(self, sidecar, result="ok", **changes):
        """Waits until the sidecar has counted the change as `result`."""
        key = "tokenside_reloads_total", result
        before = sidecar.metrics()[key]
        self.update(**changes)
        wait_for(lambda: sidecar.metrics()[key] > before, 180, f"a reload that is {result}")
