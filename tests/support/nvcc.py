def mock_nvcc(folder, release):
    """A program that prints its version as nvcc does, and compiles nothing."""
    folder.mkdir(parents=True)
    program = folder / "nvcc"
    program.write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n"
    )
    program.chmod(0o755)
    return program
