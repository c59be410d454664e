"""The service around `worldengine`: API, stores, worker, client and command line."""
