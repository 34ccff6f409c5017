import pytest


@pytest.fixture(params=[None, 5], ids=["dense", "top5"])
def top_k(request):
    return request.param
