import itertools

import pytest

from sluice.npu import OfflineCompiler, Simulator


@pytest.fixture
def compiled(tmp_path):
    """Compiles as OfflineCompiler does, and gives a Simulator of the folder, which checks it."""
    numbers = itertools.count()

    def compile_and_load(*args, **options):
        folder = tmp_path / f"compiled{next(numbers)}"
        OfflineCompiler.compile(*args, **options).save(folder)
        return Simulator(folder)

    return compile_and_load
