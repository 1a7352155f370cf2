"""A user's site: the example and profile that `init` writes, and the checks of `doctor`."""
