"""Six square views that together cover every direction."""

from worldengine.camera import Camera, make_pose

TURNS = tuple(
    make_pose(yaw_deg=yaw, pitch_deg=pitch)
    for yaw, pitch in [(0, 0), (90, 0), (180, 0), (270, 0), (0, 90), (0, -90)]
)
"""Four around, then up and down."""


def face_camera(side: int, overlap_px: float = 1.5) -> Camera:
    """A view of 90°, and `overlap_px` more on each side, so that no crack opens between faces."""
    return Camera.centred(side, side, side / 2 - overlap_px)
