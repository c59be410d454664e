"""`worldengine bench`: from an action in to H.264 out. Needs neither av nor FastAPI."""
