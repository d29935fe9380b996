"""Many devices and hosts: the mesh, the sharding table, pipeline stages, and moves between them."""
