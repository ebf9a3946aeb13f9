"""What the runner needs from its host: leases, ports, free device memory and processes."""
