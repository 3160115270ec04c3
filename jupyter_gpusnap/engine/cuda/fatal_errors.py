"""The errors of a program after which every CUDA call in its process fails."""

from __future__ import annotations

# The driver's name, the runtime's name, and the description. Libraries quote one or another.
_ERRORS = (
    ("CUDA_ERROR_ASSERT", "cudaErrorAssert", "device-side assert triggered"),
    ("CUDA_ERROR_CONTAINED", "cudaErrorContained", "Invalid access of peer GPU memory"),
    ("CUDA_ERROR_HARDWARE_STACK_ERROR", "cudaErrorHardwareStackError", "hardware stack error"),
    ("CUDA_ERROR_ILLEGAL_ADDRESS", "cudaErrorIllegalAddress", "illegal memory access"),
    ("CUDA_ERROR_ILLEGAL_INSTRUCTION", "cudaErrorIllegalInstruction", "illegal instruction"),
    ("CUDA_ERROR_INVALID_ADDRESS_SPACE", "cudaErrorInvalidAddressSpace", "global/shared address space"),
    ("CUDA_ERROR_INVALID_PC", "cudaErrorInvalidPc", "invalid program counter"),
    ("CUDA_ERROR_LAUNCH_FAILED", "cudaErrorLaunchFailure", "unspecified launch failure"),
    ("CUDA_ERROR_LAUNCH_TIMEOUT", "cudaErrorLaunchTimeout", "the launch timed out"),
    ("CUDA_ERROR_MISALIGNED_ADDRESS", "cudaErrorMisalignedAddress", "misaligned address"),
    ("CUDA_ERROR_TENSOR_MEMORY_LEAK", "cudaErrorTensorMemoryLeak", "tensor memory not completely freed"),
)


def named_in(text: str) -> bool:
    return any(words in text for error in _ERRORS for words in error)
