"""The queue policy and the cost of a request, for the proxy and the simulator alike."""
