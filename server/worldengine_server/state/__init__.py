"""Sessions, steps, jobs and leases: the rules of the service, over any store. No tensors."""
