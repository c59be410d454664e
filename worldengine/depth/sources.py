from worldengine.depth.layout import Layout


def open_depth_source(spec, runtime):
    return Layout()
