"""Photos, depth maps, camera paths and posed clips in; video and point clouds out."""
