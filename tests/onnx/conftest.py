import pytest


@pytest.fixture(params=["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)])
def device(request):
    return request.param
