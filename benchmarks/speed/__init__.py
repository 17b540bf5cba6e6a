"""Speed, memory and storage, beside the Collector and the floor: `make bench`."""
