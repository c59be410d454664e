"""Files that people bring: photos, depth maps, camera paths and posed clips."""
