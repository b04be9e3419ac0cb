from support.cluster import cluster, runner  # noqa: F401
