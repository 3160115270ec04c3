"""Save a running Jupyter kernel with its GPU state, and load it back."""

# No imports up here: this file runs with the notebook's folder first on sys.path.

__version__ = "0.2.0"


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext jupyter_gpusnap`."""
    from .agent.magic import register_unsupervised

    register_unsupervised(shell)
