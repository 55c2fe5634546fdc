import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    """`make test` gives each process one thread, with which a kernel's jobs could not race."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)
