import support.cublas  # noqa: F401  (emulated devices multiply matrices through this stand-in)
