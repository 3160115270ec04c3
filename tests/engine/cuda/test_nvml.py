import sys
from unittest import mock

import pynvml
import pytest

from jupyter_gpusnap.engine.cuda import nvml
from jupyter_gpusnap.engine.cuda.checkpoint import Cuda


@pytest.fixture
def library(monkeypatch):
    library = mock.MagicMock(NVMLError=pynvml.NVMLError, nvmlDeviceGetUUID=str)
    library.nvmlDeviceGetCount.return_value = 2
    monkeypatch.setitem(sys.modules, "pynvml", library)
    return library


def test_a_gpu_that_cannot_be_opened_is_passed_over(library):
    library.nvmlDeviceGetHandleByIndex.side_effect = [pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION), "GPU-1"]
    assert [gpu.uuid for gpu in nvml.gpus()] == ["GPU-1"]


def test_a_gpu_without_samples_does_not_hide_the_work_on_another(library):
    samples = [mock.Mock(pid=7, smUtil=0), mock.Mock(pid=8, smUtil=40)]
    library.nvmlDeviceGetProcessUtilization.side_effect = [pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND), samples]
    assert nvml.busy_pids() == {8}


def test_a_failed_shutdown_loses_no_answer(library):
    library.nvmlDeviceGetHandleByIndex.side_effect = ["GPU-0", "GPU-1"]
    library.nvmlShutdown.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    assert [gpu.uuid for gpu in nvml.gpus()] == ["GPU-0", "GPU-1"]


def test_it_stays_started_through_an_operation_and_no_longer(library):
    def users():
        return library.nvmlInit.call_count - library.nvmlShutdown.call_count

    cuda = Cuda()
    for _ in range(2):
        cuda.warm_up()
        nvml.gpus()
        assert users() == 1
    cuda.close()
    assert users() == 0
